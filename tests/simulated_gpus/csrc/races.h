// Finds memory that two streams use, one of them writing, with no event between.
#pragma once

#include <ATen/ATen.h>

#include "timeline.h"

namespace sim {

using at::Tensor;

// The bytes that a tensor covers.
class Region {
 public:
  Region(const char* begin, size_t bytes) : begin_(begin), end_(begin + bytes) {}

  explicit Region(const Tensor& tensor)
      : Region(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()) {
    if (tensor.is_non_overlapping_and_dense()) return;
    item_ = tensor.itemsize();
    end_ = begin_ + item_;
    for (int64_t dim = 0; dim < tensor.dim(); dim++) {
      dims_.emplace_back(tensor.size(dim), tensor.stride(dim) * item_);
      end_ += (tensor.size(dim) - 1) * tensor.stride(dim) * item_;
    }
  }

  bool operator==(const Region&) const = default;

  bool covers(const Region& other) const {
    return dims_.empty() ? begin_ <= other.begin_ && other.end_ <= end_ : *this == other;
  }

  // Exact, since two streams may well work on different columns of one matrix.
  bool overlaps(const Region& other) const {
    const char *low = std::max(begin_, other.begin_), *high = std::min(end_, other.end_);
    if (low >= high) return false;
    if (dims_.empty() && other.dims_.empty()) return true;
    std::vector<bool> mine(high - low);
    bool shared = false;
    each_byte(low, high, begin_, 0, [&](size_t i) { mine[i] = true; });
    other.each_byte(low, high, other.begin_, 0, [&](size_t i) { shared |= mine[i]; });
    return shared;
  }

 private:
  void each_byte(
      const char* low, const char* high, const char* start, size_t dim,
      const std::function<void(size_t)>& visit) const {
    if (dim < dims_.size()) {
      auto [size, stride] = dims_[dim];
      for (int64_t i = 0; i < size; i++) each_byte(low, high, start + i * stride, dim + 1, visit);
      return;
    }
    const char* stop = std::min(high, dims_.empty() ? end_ : start + item_);
    for (const char* byte = std::max(low, start); byte < stop; byte++) visit(byte - low);
  }

  const char *begin_, *end_;
  int64_t item_ = 0;
  std::vector<std::pair<int64_t, int64_t>> dims_;  // sizes and strides in bytes; none if dense
};

struct Access {
  std::string op;
  Tick tick;
  Region region;
  bool writes;
  bool before_free = false;  // it was made to the tensor that had this memory before

  bool conflicts_with(const Region& other, bool other_writes) const {
    return (writes || other_writes) && region.overlaps(other);
  }

  std::string describe() const {
    return c10::str(op, writes ? " writes" : " reads", " on ", stream_name(tick.stream));
  }
};

// The accesses to one allocation that a later one could still race with.
struct AccessHistory {
  std::vector<Access> accesses;

  void add(const Access& next) {
    std::optional<Access> rival;
    std::erase_if(accesses, [&](const Access& earlier) {
      if (timeline.host_knows(earlier.tick)) return true;
      if (timeline.precedes(earlier.tick, next.tick.stream)) {
        return (next.writes || !earlier.writes) && next.region.covers(earlier.region);
      }
      if (!earlier.conflicts_with(next.region, next.writes)) return false;
      rival = earlier;
      return true;
    });
    accesses.push_back(next);
    if (!rival) return;
    TORCH_CHECK(
        !rival->before_free, "Simulated GPU: stream race. ", next.describe(),
        " to memory that was freed while ", rival->op, " may still use it on ",
        stream_name(rival->tick.stream),
        ". Call record_stream, or keep the tensor until its own stream has waited.");
    TORCH_CHECK(
        false, "Simulated GPU: stream race. ", next.describe(), " and ", rival->describe(),
        ", to the same memory with no event between. Wait for that stream, event or Work first.");
  }
};

}  // namespace sim
