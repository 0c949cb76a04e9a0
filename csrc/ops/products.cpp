#include "csrc/ops/products.h"

#include "csrc/streaming.h"

namespace windlass {
namespace {

int rows_per_piece(const Processor& cpu, const Matrix& matrix, const TokenBlock& block,
                   int64_t all_rows) {
  const int tokens = block.count;
  const auto share = [&](int tasks_per_thread, int unit, int most) {
    const int64_t rows = all_rows / (tasks_per_thread * cpu.pool.threads());
    return static_cast<int>(std::max<int64_t>(std::min<int64_t>(rows, most) / unit, 1) * unit);
  };
  // A stage ends with its last task, so tasks are short, but they share no cache line of results.
  if (block.streams()) {
    constexpr size_t kMostBytes = 64 << 10;
    return share(4, 16, std::min<size_t>(kMostBytes / matrix.row_bytes, kMaxProductRows));
  }
  // Each piece reads all of its block's activations, and AMX too quickly for few rows.
  const int room = std::min(Processor::kBlockFloats / tokens, kMaxProductRows);
  const bool few = cpu.packs(matrix, tokens) && tokens * matrix.columns > 1 << 18;
  return share(few ? 4 : 16, kMaxTileRows, room);
}

}  // namespace

void add_token_blocks(const Processor& cpu, const Matrix& matrix, TokenBlock tokens,
                      Table<TokenBlock>& out) {
  // The other micro-kernels keep a block's whole rows in the level-2 cache, and their token counts
  // divide 12.
  const bool packs = cpu.packs(matrix, tokens.count);
  const int most = packs ? kMaxBlockTokens : std::clamp(256 * 1024 / matrix.columns, 96, 256);
  for (int left = divide_up(tokens.count, most); tokens.count > 0; --left) {
    const int count =
        std::min(tokens.count, round_up(divide_up(tokens.count, left), packs ? 32 : 12));
    out.push_back({tokens.first, count, tokens.gather, tokens.of_large_step});
    tokens.first += count;
    tokens.count -= count;
  }
}

Activations::Activations(Processor& cpu, Scratch& scratch, Input x,
                         std::span<const TokenBlock> blocks, std::span<const Matrix> readers)
    : blocks(blocks),
      cpu_(cpu),
      x_(x),
      level_bytes_(cpu.kernels.quantised_bytes(x.width)),
      tasks_(&cpu.notes),
      forms_(&cpu.notes),
      first_forms_(&cpu.notes) {
  for (const Matrix& reader : readers) {
    require(reader.columns == x.width && x.width % kGroup == 0,
            "a product's inputs must match its weights, and be a multiple of 32");
  }
  size_t bytes = 0;
  tasks_.reserve(blocks.size());
  forms_.reserve(blocks.size());
  first_forms_.reserve(blocks.size());
  for (int block = 0; block < std::ssize(blocks); ++block) {
    const int tokens = blocks[block].count;
    first_forms_.push_back(static_cast<int>(forms_.size()));
    for (const Matrix& reader : readers) {
      const Packing* packing = packing_for(reader, block);
      if ((!packing && !reader.format->quantised) || find_form(block, packing)) continue;
      const int step = packing ? kPackTokens : divide_up(2048, x.width);
      for (int first = 0; first < tokens; first += step) {
        tasks_.push_back(
            {block, static_cast<int>(forms_.size()), first, std::min(step, tokens - first)});
      }
      forms_.push_back({packing, bytes});
      bytes += packing ? packing->bytes(tokens, x.width) : level_bytes_ * tokens;
    }
  }
  memory_ = scratch.take<std::byte>(bytes);
}

const Packing* Activations::packing_for(const Matrix& reader, int block) const {
  return cpu_.packs(reader, blocks[block].count) ? reader.format->packing : nullptr;
}

const Activations::Form* Activations::find_form(int block, const Packing* packing) const {
  const auto found = std::ranges::find(forms_.begin() + first_forms_[block], forms_.end(), packing,
                                       &Form::packing);
  return found == forms_.end() ? nullptr : &*found;
}

const float* Activations::row(const TokenBlock& block, int token) const {
  return x_[block.gather ? block.gather[block.first + token] : block.first + token];
}

void Activations::operator()(Claim claim) const {
  const auto [place, form, first, count] = tasks_[claim.task];
  const TokenBlock& block = blocks[place];
  std::byte* out = memory_ + forms_[form].offset;
  const Packing* packing = forms_[form].packing;
  if (!packing) {
    for (int token = first; token < first + count; ++token) {
      cpu_.kernels.quantise(row(block, token), x_.width, out + token * level_bytes_);
    }
    return;
  }
  const float* rows[kPackTokens];
  for (int i = 0; i < count; ++i) rows[i] = row(block, first + i);
  packing->pack(rows, first, block.count, x_.width, out);
}

void Activations::multiply_into(const Matrix& matrix, const Piece& piece, Output out) const {
  const TokenBlock& block = blocks[piece.block];
  const Packing* packing = packing_for(matrix, piece.block);
  const Form* form =
      packing || matrix.format->quantised ? find_form(piece.block, packing) : nullptr;
  const void* inputs[kMaxBlockTokens];
  for (int i = 0; i < (packing ? 1 : block.count); ++i) {
    inputs[i] =
        form ? memory_ + form->offset + i * level_bytes_ : static_cast<const void*>(row(block, i));
  }
  const size_t input_bytes = block.count * (form ? level_bytes_ : x_.width * sizeof(float));
  const int step =
      block.streams() && input_bytes > kCachedInputBytes ? kMaxStreamTokens : block.count;
  for (int first = 0; first < block.count; first += step) {
    (packing ? matrix.format->multiply_packed : matrix.format->multiply)(
        matrix, {piece.first_row, piece.rows, piece.rows_ahead, inputs + first,
                 std::min(step, block.count - first), out[first], size_t(out.stride),
                 cpu_.workspace(piece.thread)});
  }
}

Output Activations::multiply(const Matrix& matrix, const Piece& piece, int which) const {
  // The extra line keeps rows from sharing cache sets.
  const Output out{cpu_.block(piece.thread, which), blocks[piece.block].count, piece.rows,
                   round_up(piece.rows, kMaxTileRows) + 16};
  multiply_into(matrix, piece, out);
  return out;
}

Pieces::Pieces(Processor& cpu, std::span<const TokenBlock> blocks, std::span<const Pass> passes)
    : passes_(passes), runs_(&cpu.notes), team_starts_(&cpu.notes) {
  int64_t all_rows = 0;
  for (const Pass& pass : passes) all_rows += pass.rows;
  const int teams = cpu.pool.teams();
  runs_.reserve(passes.size() * teams);
  team_starts_.reserve(teams + 1);
  int tasks = 0;
  for (int team = 0; team < teams; ++team) {
    team_starts_.push_back(tasks);
    for (int index = 0; index < std::ssize(passes); ++index) {
      const Pass& pass = passes[index];
      const int band = pass.matrix->band_rows;
      const auto edge = [&](int of_team) {
        const int row = static_cast<int>(int64_t{pass.matrix->rows} * of_team / teams);
        return std::clamp(round_up(row, std::max(kMaxTileRows, band)), pass.first_row,
                          pass.first_row + pass.rows);
      };
      const int first = edge(team), end = edge(team + 1);
      if (first == end) continue;
      const int step = rows_per_piece(cpu, *pass.matrix, blocks[pass.block], all_rows);
      // Two pieces that shared a band would each compute all of it.
      const int origin = first - (pass.matrix->lead + first) % band;
      runs_.push_back({tasks, index, origin, first, end, std::max(step / band, 1) * band});
      tasks += divide_up(end - origin, runs_.back().step);
    }
  }
  team_starts_.push_back(tasks);
}

Piece Pieces::operator[](Claim claim) const {
  const Run& run = std::ranges::upper_bound(runs_, claim.task, {}, &Run::first_task)[-1];
  const auto row_of = [&](int task) {
    const int64_t row = run.origin + int64_t{task - run.first_task} * run.step;
    return static_cast<int>(std::clamp<int64_t>(row, run.first_row, run.end_row));
  };
  const int first = row_of(claim.task), end = row_of(claim.task + 1);
  return {run.pass,    passes_[run.pass].block,     first,
          end - first, row_of(claim.run_end) - end, claim.thread};
}

Bytes Pieces::reads(Claim claim) const {
  const Piece piece = (*this)[claim];
  const Matrix rows =
      passes_[piece.pass].matrix->slice(piece.first_row, piece.rows + piece.rows_ahead);
  return {rows.data + rows.lead * rows.row_bytes, rows.rows * rows.row_bytes};
}

Output multiply_alone(const Processor& cpu, const Matrix& matrix, Input x, void* packed,
                      int thread) {
  const int stride = round_up(matrix.rows, kMaxTileRows) + 16;
  const Output out{cpu.block(thread, 0), x.count, matrix.rows, stride};
  const float* rows[kMaxBlockTokens];
  const void* inputs[kMaxBlockTokens];
  for (int i = 0; i < x.count; ++i) inputs[i] = rows[i] = x[i];
  if (packed) {
    for (int first = 0; first < x.count; first += kPackTokens) {
      matrix.format->packing->pack(rows + first, first, x.count, matrix.columns, packed);
    }
    inputs[0] = packed;
  }
  (packed ? matrix.format->multiply_packed : matrix.format->multiply)(
      matrix,
      {0, matrix.rows, 0, inputs, x.count, out.data, size_t(stride), cpu.workspace(thread)});
  return out;
}

void multiply_gated(const Processor& cpu, const Activations& x, const GatedPair& pair,
                    const Piece& piece, Output out) {
  const Output gates = x.multiply(pair.gate, piece, 0), ups = x.multiply(pair.up, piece, 1);
  add_bias(cpu, pair.gate_bias, piece, gates);
  add_bias(cpu, pair.up_bias, piece, ups);
  const auto activate = cpu.kernels.activation->activate;
  for (int i = 0; i < gates.count; ++i) {
    activate(pair.activation, gates[i], ups[i], piece.rows, out[i] + piece.first_row);
  }
}

void add_bias(const Processor& cpu, Vector bias, const Piece& piece, Output products) {
  if (bias.empty()) return;
  for (int i = 0; i < products.count; ++i) {
    cpu.kernels.scale_into(&bias[piece.first_row], 1, true, piece.rows, products[i]);
  }
}

}  // namespace windlass
