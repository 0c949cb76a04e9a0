// When a product can stream its rows past more than kMaxStreamTokens tokens in one pass.
#pragma once

#include <cstddef>

namespace windlass {

// Each row reads every token's inputs, so more tokens gain only while those stay in the cache.
constexpr size_t kCachedInputBytes = 40 << 10;

}  // namespace windlass
