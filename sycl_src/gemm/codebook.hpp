// The ways to look up a 4-bit code in a weight's codebook. Each gives the value for the low four bits of
// `code`, and ignores its other bits.
#pragma once

#include "gemm/block.hpp"

namespace xpunorm {

XPUNORM_INLINE bool has_codebook() { return type::codebook() != Type::absent; }

// Reads the codebook where it lies, through the cache.
class GlobalCodebook {
  const void* values_ = nullptr;

 public:
  GlobalCodebook() = default;
  XPUNORM_INLINE explicit GlobalCodebook(const ProductArgs& w) : values_(w.codebook) {}

  XPUNORM_INLINE float operator[](uint32_t code) const {
    return load<float, 1>(type::codebook(), values_, code % kCodebookSize)[0];
  }
};

// Reads a copy in local memory. Each value has a bank of its own there, so no two lanes wait for each other.
class LocalCodebook {
  Local<float>* values_;

 public:
  LocalCodebook() = default;

  // Makes the copy. The work-group must pass a barrier before it looks anything up.
  XPUNORM_INLINE LocalCodebook(const ProductArgs& w, Local<float>* memory) : values_(memory) {
    if (!has_codebook() || sub_group_id() != 0) return;
    repeat<(kCodebookSize + kSubGroup - 1) / kSubGroup>([&](int i) {
      const uint32_t code = (i * kSubGroup + sub_group_lane()) % kCodebookSize;
      values_[code] = GlobalCodebook(w)[code];
    });
  }

  XPUNORM_INLINE float operator[](uint32_t code) const { return values_[code % kCodebookSize]; }
};

#if XPUNORM_SUB_GROUP == 32
// Each lane holds one value, and a lookup is a shuffle, in which all lanes must take part. A shuffle reads
// five bits of the code. Both halves of the sub-group hold the codebook, so the fifth needs no mask.
class ShuffledCodebook {
  float own_ = 0;

 public:
  ShuffledCodebook() = default;
  XPUNORM_INLINE explicit ShuffledCodebook(const ProductArgs& w) {
    if (has_codebook()) own_ = GlobalCodebook(w)[sub_group_lane()];
  }

  XPUNORM_INLINE float operator[](uint32_t code) const {
    return sycl::select_from_group(sub_group(), own_, code);
  }
};
#endif

}  // namespace xpunorm
