// Which devices this process sees, and each thread's current device and streams.
#pragma once

#include <c10/core/Stream.h>

#include <algorithm>
#include <atomic>
#include <sstream>
#include <vector>

namespace sim {

constexpr int kMaxDevices = 16;

inline std::string environment(const char* name, const char* fallback = "") {
  const char* value = std::getenv(name);
  return value ? value : fallback;
}

// The machine's number for each visible device. As in CUDA, a bad entry ends the list.
inline const std::vector<int>& visible_devices() {
  static const auto* visible = [] {
    std::vector<std::string> all;
    for (int i = 0; i < std::stoi(environment("SIMULATED_GPUS")); i++) {
      all.push_back(std::to_string(i));
    }
    auto* found = new std::vector<int>;
    std::istringstream entries(environment("CUDA_VISIBLE_DEVICES", c10::Join(",", all).c_str()));
    for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
      if (std::ranges::find(all, entry) == all.end()) break;
      found->push_back(std::stoi(entry));
    }
    return found;
  }();
  return *visible;
}

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_stream_ids[kMaxDevices] = {};

// An index of -1 means the current device.
inline c10::Device cuda_device(c10::DeviceIndex index = -1) {
  if (index < 0) index = current_device;
  TORCH_CHECK(index < std::ssize(visible_devices()), "CUDA error: invalid device ordinal");
  return {c10::kCUDA, index};
}

inline c10::Stream stream_with_id(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, cuda_device(device.index()), id);
}

inline c10::Stream current_stream(c10::Device device) {
  return stream_with_id(device, current_stream_ids[cuda_device(device.index()).index()]);
}

// Futures take a stream for every callback, so those come from a fixed pool.
constexpr int kPooledStreams = 32;

inline c10::Stream pooled_stream(c10::Device device) {
  static std::atomic<long> taken = 0;
  return stream_with_id(device, 1 + taken++ % kPooledStreams);
}

inline c10::Stream new_stream(c10::Device device) {
  static std::atomic<long> last = kPooledStreams;
  return stream_with_id(device, ++last);
}

}  // namespace sim
