// Chooses each token's experts.
#include <cmath>
#include <limits>

#include "csrc/ops/ops.h"

namespace windlass {
namespace {

constexpr int kMostExperts = 4096;
constexpr float kNever = -std::numeric_limits<float>::infinity();

// Fills `best` with the indices of the highest ranks; of equals, the lower index first.
void choose_best(std::span<const float> ranks, std::span<int32_t> best) {
  const int wanted = static_cast<int>(best.size());
  for (int index = 0; index < std::ssize(ranks); ++index) {
    int place = std::min(index, wanted);
    for (; place > 0 && ranks[index] > ranks[best[place - 1]]; --place) {
      if (place < wanted) best[place] = best[place - 1];
    }
    if (place < wanted) best[place] = index;
  }
}

void rule_out_weak_groups(const Gating& gating, std::span<float> ranks) {
  const size_t size = ranks.size() / gating.groups;
  float group_ranks[kMostExperts];
  int32_t order[kMostExperts], leaders[2];
  for (int group = 0; group < gating.groups; ++group) {
    const auto members = ranks.subspan(group * size, size);
    choose_best(members, std::span(leaders, gating.group_leaders));
    group_ranks[group] = members[leaders[0]] + (gating.group_leaders > 1 ? members[leaders[1]] : 0);
  }
  choose_best(std::span(group_ranks, gating.groups), std::span(order, gating.groups));
  for (int place = gating.kept_groups; place < gating.groups; ++place) {
    std::ranges::fill(ranks.subspan(order[place] * size, size), kNever);
  }
}

void score(Vector logits, const Gating& gating, float* scores) {
  if (gating.root_softplus) {
    std::ranges::transform(logits, scores, [](float x) {
      return std::sqrt(std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))));
    });
    return;
  }
  const bool sigmoid = gating.sigmoid;
  const float peak = *std::ranges::max_element(logits);
  float total = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    total += scores[i] = sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - peak);
  }
  if (sigmoid) return;
  for (float& each : std::span(scores, logits.size())) each /= total;
}

}  // namespace

void route(Processor& cpu, Input logits, const Gating& gating, Rows<int32_t> experts,
           Output weights) {
  const int top_k = experts.width, count = logits.width;
  require(experts.count == logits.count && weights.is(logits.count, top_k) && top_k >= 1 &&
              count <= kMostExperts && (gating.bias.empty() || std::ssize(gating.bias) == count),
          "a routing must have a row for each token, and a bias for each of at most 4,096 experts");
  require(gating.kept_groups >= 1 && gating.kept_groups <= gating.groups &&
              count % gating.groups == 0 && top_k <= count / gating.groups * gating.kept_groups &&
              gating.group_leaders >= 1 &&
              gating.group_leaders <= std::min(2, count / gating.groups),
          "experts must form equal groups, of which the kept ones hold enough to choose from");
  const bool grouped = gating.kept_groups < gating.groups;
  // Logits rank as their scores do, and stay apart where those round to one value.
  const bool by_logit = gating.bias.empty() && (!grouped || gating.group_leaders == 1);

  cpu.each_row(logits.count, 8 * count, [&](int token) {
    float scores[kMostExperts], ranks[kMostExperts];
    score(Vector(logits[token], count), gating, scores);
    for (int i = 0; i < count; ++i) {
      ranks[i] =
          by_logit ? logits[token][i] : scores[i] + (gating.bias.empty() ? 0 : gating.bias[i]);
    }
    if (grouped) rule_out_weak_groups(gating, std::span(ranks, count));
    const std::span best(experts[token], top_k);
    choose_best(std::span(ranks, count), best);
    float total = 1e-20f;
    for (const int expert : best) total += scores[expert];
    for (int i = 0; i < top_k; ++i) {
      weights[token][i] = gating.normalise ? scores[best[i]] / total : scores[best[i]];
    }
  });
}

}  // namespace windlass
