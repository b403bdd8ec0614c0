// The order of work on streams, as vector clocks, and a thread that runs the work that has to wait.
//
// Work runs at once if all that precedes it has finished. Otherwise it is queued, so the host runs
// ahead of a collective whose peers are late. One mutex guards all of the simulator's state. Its
// holder must never need the GIL, so it touches only tensors that Python has not seen.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "devices.h"

namespace sim {

using namespace std::chrono_literals;
using Time = std::chrono::steady_clock;

inline auto* state_mutex = new std::recursive_mutex;

struct Lock : std::unique_lock<std::recursive_mutex> {
  Lock() : unique_lock(*state_mutex) {}
};

// A forked child, such as a DataLoader's worker, must be able to free the tensors that it inherits.
inline const int fork_handlers = pthread_atfork(
    [] { state_mutex->lock(); }, [] { state_mutex->unlock(); },
    [] { state_mutex = new std::recursive_mutex; });

using StreamKey = int64_t;

inline StreamKey key_of(c10::Stream stream) {
  return stream.id() * kMaxDevices + stream.device_index();
}

inline std::string stream_name(StreamKey key) {
  return c10::str("stream ", key / kMaxDevices, " of cuda:", key % kMaxDevices);
}

// The n-th piece of work on a stream.
struct Tick {
  StreamKey stream;
  long number;
};

// For each stream, how much of its work comes before some point.
struct Clock {
  std::map<StreamKey, long> counts;

  bool includes(Tick tick) const {
    auto found = counts.find(tick.stream);
    return found != counts.end() && found->second >= tick.number;
  }

  void merge(const Clock& other) {
    for (auto [stream, count] : other.counts) counts[stream] = std::max(counts[stream], count);
  }
};

enum class SyncDebugMode { kOff, kWarn, kError };

class Timeline {
 public:
  std::atomic<SyncDebugMode> sync_debug_mode = SyncDebugMode::kOff;
  std::atomic<bool> device_asserted = false;

  // What streams do

  Tick advance(c10::Stream stream) {
    Lock lock;
    StreamKey key = key_of(stream);
    return {key, ++clocks_[key].counts[key]};
  }

  Clock record(c10::Stream stream) {
    Lock lock;
    return clocks_[key_of(stream)];
  }

  Clock record_device(c10::DeviceIndex device) {
    Lock lock;
    Clock all;
    for (auto& [key, clock] : clocks_) {
      if (key % kMaxDevices == device) all.merge(clock);
    }
    return all;
  }

  void wait(c10::Stream stream, const Clock& event) {
    Lock lock;
    StreamKey key = key_of(stream);
    clocks_[key].merge(event);
    std::erase_if(clocks_[key].counts, [&](auto& entry) {
      return entry.first != key && host_.includes({entry.first, entry.second});
    });
  }

  // Whether `earlier` is sure to have finished when the next work on `stream` starts.
  bool precedes(Tick earlier, StreamKey stream) {
    return host_.includes(earlier) || clocks_[stream].includes(earlier);
  }

  // Once its turn has come, `step` is called until it returns true.
  void enqueue(Tick tick, std::function<bool()> step) {
    Lock lock;
    std::call_once(started_, [this] { std::thread([this] { run_queues(); }).detach(); });
    queues_[tick.stream].push_back({tick.number, clocks_[tick.stream], std::move(step)});
    enqueued_.notify_all();
  }

  bool finished(const Clock& point, StreamKey except = -1) {
    Lock lock;
    for (auto& [stream, queue] : queues_) {
      if (stream != except && point.includes({stream, queue.front().number})) return false;
    }
    return true;
  }

  bool idle(c10::Stream stream) { return queues_.empty() || finished(clocks_[key_of(stream)]); }

  // When `point` is reached, as an event with timing notes it. It is set once `point` has finished.
  std::shared_ptr<Time::time_point> stamp(const Clock& point) {
    Lock lock;
    auto time = std::make_shared<Time::time_point>(Time::now());
    if (!finished(point)) stamps_.emplace_back(point, time);
    return time;
  }

  size_t queue_length(c10::Stream stream) {
    auto found = queues_.find(key_of(stream));
    return found == queues_.end() ? 0 : found->second.size();
  }

  // What the host does

  bool host_knows(Tick tick) const { return host_.includes(tick); }

  // `lock` must be this thread's only hold on the mutex.
  void block_until(Lock& lock, const std::function<bool()>& condition) {
    for (raise_errors(); !condition(); raise_errors()) progressed_.wait_for(lock, 20ms);
  }

  bool query(const Clock& point) {
    Lock lock;
    raise_device_assert();
    if (!finished(point)) return false;
    host_.merge(point);
    run_completions([&](const Completion& one) { return host_.includes(one.tick); });
    return true;
  }

  void synchronize(const Clock& point) {
    Lock lock;
    if (!query(point)) block_until(lock, [&] { return query(point); });
    raise_errors();
  }

  void count_sync(const std::string& what) {
    const char* message = "called a synchronizing CUDA operation: ";
    TORCH_CHECK(sync_debug_mode != SyncDebugMode::kError, message, what);
    if (sync_debug_mode == SyncDebugMode::kWarn) TORCH_WARN(message, what);
  }

  // Call `action` when the host learns that `tick` has finished, or at `complete_early(owner)`.
  void on_completion(Tick tick, const void* owner, std::function<void()> action) {
    completions_.push_back({tick, owner, std::move(action)});
  }

  void complete_early(const void* owner) {
    run_completions([&](const Completion& one) { return one.owner == owner; });
  }

  // Errors

  // For a fault that is found where nothing can be thrown. The next launch or sync raises it, once.
  void report(const std::string& fault) {
    Lock lock;
    if (!fault_.empty()) return;
    fault_ = fault;
    std::cerr << "Simulated GPU: " << fault << std::endl;
    progressed_.notify_all();
  }

  void raise_errors() {
    Lock lock;
    raise_device_assert();
    std::string fault = std::exchange(fault_, "");
    TORCH_CHECK(fault.empty(), "Simulated GPU: ", fault);
  }

 private:
  struct Task {
    long number;
    Clock after;
    std::function<bool()> step;
  };

  struct Completion {
    Tick tick;
    const void* owner;
    std::function<void()> action;
  };

  void raise_device_assert() {
    constexpr int kCudaErrorAssert = 710;
    if (!device_asserted) return;
    throw c10::AcceleratorError(
        {__func__, __FILE__, __LINE__}, kCudaErrorAssert,
        "CUDA error: device-side assert triggered");
  }

  void run_completions(const std::function<bool(const Completion&)>& due) {
    for (Completion& one : std::exchange(completions_, {})) {
      if (due(one)) one.action();
      else completions_.push_back(std::move(one));
    }
  }

  bool finish_one_task() {
    for (auto& [stream, queue] : queues_) {
      if (!finished(queue.front().after, stream)) continue;
      try {
        if (!queue.front().step()) continue;
      } catch (const std::exception& error) {
        report(c10::str("Queued work failed: ", error.what()));
      }
      queue.pop_front();
      if (queue.empty()) queues_.erase(StreamKey(stream));
      auto now = Time::now();
      std::erase_if(stamps_, [&](auto& one) {
        *one.second = now;
        return finished(one.first);
      });
      return true;
    }
    return false;
  }

  // Peers are polled, less often the longer they take.
  void run_queues() {
    Lock lock;
    for (auto pause = 100us;; pause = std::min<std::chrono::microseconds>(2 * pause, 4ms)) {
      while (!device_asserted && finish_one_task()) pause = 100us;
      progressed_.notify_all();
      if (queues_.empty()) enqueued_.wait(lock);
      else enqueued_.wait_for(lock, pause);
    }
  }

  std::map<StreamKey, Clock> clocks_;
  std::map<StreamKey, std::deque<Task>> queues_;  // none is empty
  Clock host_;                                    // what a sync or a query has shown to be finished
  std::vector<Completion> completions_;
  std::vector<std::pair<Clock, std::shared_ptr<Time::time_point>>> stamps_;
  std::string fault_;
  std::condition_variable_any enqueued_, progressed_;
  std::once_flag started_;
};

// Like all state here it is never destroyed: threads and tensors outlive static destructors.
inline Timeline& timeline = *new Timeline;

}  // namespace sim
