// A mixture whose experts are still arriving. It runs those that are here in the meantime.
#include <algorithm>
#include <map>

#include "csrc/paging/pager.h"

namespace windlass {
namespace {

// Past this, the products of a whole layer are too large to keep.
constexpr int kMostTokensOutOfOrder = 32;

// Products would make a small step a large one, in which an expert with that many tokens rounds
// otherwise.
bool crowds_an_expert(Rows<const int32_t> experts) {
  if (experts.count <= kMaxStreamTokens || experts.count > kSmallStep) return false;
  std::map<int, int> tokens;
  for (int token = 0; token < experts.count; ++token) {
    for (const int id : std::span(experts[token], experts.width)) {
      if (id >= 0 && ++tokens[id] > kMaxStreamTokens) return true;
    }
  }
  return false;
}

// Some experts, for as long as they must stay in RAM.
struct Group {
  Group(PagedLayer& layer, std::vector<int>& left, bool in_order)
      : layer(layer), places(layer.pager.take(layer, left, in_order)) {}
  ~Group() { layer.pager.release(layer, places); }

  // The routing in one row, with -1 for all other experts.
  std::vector<int32_t> choices(Rows<const int32_t> experts) const {
    std::vector<int32_t> ids;
    ids.reserve(size_t(experts.count) * experts.width);
    for (int token = 0; token < experts.count; ++token) {
      for (const int id : std::span(experts[token], experts.width)) {
        ids.push_back(std::ranges::binary_search(places, layer.bank.place_of(id)) ? id : -1);
      }
    }
    return ids;
  }

  PagedLayer& layer;
  const std::vector<int> places;
};

// Each pair's product by itself, so that they can be made in any order and added in the usual one.
class Products {
 public:
  Products(Input x, Rows<const int32_t> experts, int width)
      : experts_(experts),
        pairs_(experts.count * experts.width),
        inputs_(size_t(pairs_) * x.width),
        ones_(pairs_, 1.0f),
        values_(size_t(pairs_) * width),
        x_{inputs_.data(), pairs_, x.width},
        products_{values_.data(), pairs_, width} {
    for (int pair = 0; pair < pairs_; ++pair) {
      std::copy_n(x[pair / experts.width], x.width, x_[pair]);
    }
  }

  void make(Processor& cpu, const Group& group) {
    const std::vector<int32_t> ids = group.choices(experts_);
    mix_experts(cpu, x_, group.layer.bank, {ids.data(), pairs_, 1}, {ones_.data(), pairs_, 1}, 1,
                products_);
  }

  void add(Processor& cpu, const ExpertBank& bank, Input weights, float scale, Output out) const {
    for (const int place : routed_places(bank, experts_)) {
      for (int pair = 0; pair < pairs_; ++pair) {
        const int token = pair / experts_.width, choice = pair % experts_.width;
        if (bank.place_of(experts_[token][choice]) != place) continue;
        cpu.kernels.scale_into(products_[pair], scale * weights[token][choice], true, out.width,
                               out[token]);
      }
    }
  }

 private:
  Rows<const int32_t> experts_;
  int pairs_;
  std::vector<float> inputs_, ones_, values_;
  Output x_, products_;
};

}  // namespace

void mix_any_experts(Processor& cpu, Input x, const ExpertBank& bank, Rows<const int32_t> experts,
                     Input weights, float scale, Output out) {
  if (!bank.paged) return mix_experts(cpu, x, bank, experts, weights, scale, out);
  require(experts.count == x.count && weights.is(x.count, experts.width) && out.count == x.count,
          "a mixture's routing and outputs must match its tokens");
  std::vector<int> left = routed_places(bank, experts);
  // An expert's own scale would be rounded into its product.
  const bool in_order = x.count > kMostTokensOutOfOrder || crowds_an_expert(experts) ||
                        std::ranges::any_of(left, [&](int at) { return bank[at].scale != 1; });
  std::optional<Products> products;
  while (!left.empty()) {
    const Group group(*bank.paged, left, in_order);
    // Sums round by their order, which is that of the places.
    if (!products && (left.empty() || group.places.back() < left.front())) {
      const std::vector<int32_t> ids = group.choices(experts);
      mix_experts(cpu, x, bank, {ids.data(), experts.count, experts.width}, weights, scale, out);
      continue;
    }
    if (!products) products.emplace(x, experts, out.width);
    products->make(cpu, group);
  }
  if (products) products->add(cpu, bank, weights, scale, out);
}

}  // namespace windlass
