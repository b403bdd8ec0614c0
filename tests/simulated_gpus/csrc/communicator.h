// An NCCL communicator, whose members pass messages as files in a folder.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "launch.h"
#include "launch_order.h"

namespace sim {

// Any collective or transfer, as what this rank sends to each member and receives from each.
struct Operation {
  std::string name;
  std::string details;                                 // which all members must agree on
  std::map<int, Tensor> sends, recvs;                  // host views
  std::optional<c10d::ReduceOp::RedOpType> reduction;  // of all `recvs`, which are then one tensor
  bool point_to_point = false;
};

struct LaunchedOperation {
  std::string name;
  int communicator;
  size_t bytes;
};

class Communicator;
inline auto& launched_operations = *new std::vector<LaunchedOperation>;
inline auto& communicators = *new std::vector<std::shared_ptr<Communicator>>;

class Communicator {
 public:
  const int rank, size;
  const c10::Stream stream;
  const std::string group;
  const bool for_pair, blocking;
  int number = -1;                    // in `communicators`
  std::atomic<bool> aborted = false;  // or shut down

  Communicator(
      int rank, int size, c10::Device device, std::string group, bool for_pair, bool blocking)
      : rank(rank),
        size(size),
        stream(new_stream(device)),
        group(std::move(group)),
        for_pair(for_pair),
        blocking(blocking) {}

  // The folder's name is NCCL's unique id. As in PyTorch, no abort ends the wait for it.
  void join(c10d::Store& store, const std::string& key) {
    if (rank == 0) {
      std::string name = shared_folder() / "nccl-XXXXXX";
      TORCH_CHECK(mkdtemp(name.data()), "Could not make ", name);
      store.set(key, name);
    }
    folder_ = store.get_to_str(key);
    const std::string member = c10::str(
        getpid(), " host-", environment("NCCL_HOSTID"), "/gpu-",
        visible_devices()[stream.device_index()]);
    write(c10::str("member-", rank), member.data(), member.size());
  }

  // Only a non-blocking communicator can be aborted while it waits for the other members.
  void await_members() {
    if (!processes_.empty()) return;
    std::vector<pid_t> processes(size);
    std::map<std::string, int> ranks_by_gpu;
    for (int member = 0; member < size; member++) {
      const auto path = folder_ / c10::str("member-", member);
      for (; !exists(path); std::this_thread::sleep_for(2ms)) {
        if (!blocking) check_usable();
      }
      std::ifstream file(path);
      std::string gpu;
      std::getline(file >> processes[member], gpu);
      auto [first, is_new] = ranks_by_gpu.emplace(gpu, member);
      TORCH_CHECK_WITH(
          DistBackendError, is_new, "NCCL error: invalid usage. Duplicate GPU detected : rank ",
          first->second, " and rank ", member, " both on", gpu);
    }
    processes_ = processes;
  }

  void check_usable() const {
    TORCH_CHECK_WITH(
        DistBackendError, !aborted, "NCCL communicator was aborted on rank ", rank, ".");
  }

  // One kernel for all of `operations`. `watchdog` is called for as long as it waits for peers.
  void launch(std::vector<Operation> operations, c10::Stream on, std::function<void()> watchdog) {
    Lock lock;
    timeline.raise_errors();
    const Tick tick = timeline.advance(on);
    for (const Operation& op : operations) {
      std::vector<Operand> operands;
      for (auto& [peer, view] : op.sends) operands.push_back({view, false});
      for (const Tensor& view : outputs(op)) operands.push_back({view, true});
      note_accesses("NCCL's " + op.name, tick, operands);
    }
    Kernel kernel;
    for (Operation& op : operations) kernel.parts.push_back(announce(std::move(op)));
    count_launch("nccl");
    timeline.enqueue(tick, [this, kernel, watchdog]() mutable {
      InsideKernel inside;
      if (step(kernel)) return true;
      watchdog();
      return false;
    });
  }

 private:
  // An operation, with the names of the files that it writes to each peer and reads from each.
  struct Part {
    Operation op;
    std::map<int, std::string> outgoing, incoming;
  };

  struct Kernel {
    std::vector<Part> parts;
    bool started = false;
  };

  // All members hear from all, and a send from its receiver, so that none can finish alone.
  Part announce(Operation op) {
    Part part;
    auto pair_with = [&](int peer, const char* out, const char* in) {
      const long n = ++message_counts_[c10::str(out, peer)];
      part.outgoing[peer] = c10::str(out, "-", n, "-from-", rank, "-to-", peer);
      part.incoming[peer] = c10::str(in, "-", n, "-from-", peer, "-to-", rank);
    };
    if (op.point_to_point) {
      for (auto& [peer, view] : op.sends) pair_with(peer, "data", "ready");
      for (auto& [peer, view] : op.recvs) pair_with(peer, "ready", "data");
    } else {
      const std::string id = c10::str(folder_.filename().string(), "/", ++collective_count_);
      for (int peer = 0; peer < size; peer++) {
        pair_with(peer, "collective", "collective");
        if (peer == rank) continue;
        launch_order_with(processes_[peer])
            .launched(id, c10::str(op.name, "(", op.details, ") on ", id));
      }
    }
    launched_operations.push_back(
        {op.name, number, std::max(distinct_bytes(op.sends), distinct_bytes(op.recvs))});
    part.op = std::move(op);
    return part;
  }

  static size_t distinct_bytes(const std::map<int, Tensor>& views) {
    std::set<const void*> seen;
    size_t bytes = 0;
    for (auto& [peer, view] : views) {
      if (view.numel() && seen.insert(view.const_data_ptr()).second) bytes += view.nbytes();
    }
    return bytes;
  }

  // What the operation changes. An all-gather in place leaves this rank's part alone.
  std::vector<Tensor> outputs(const Operation& op) const {
    std::vector<Tensor> views;
    for (auto& [peer, view] : op.recvs) {
      if (op.reduction) return {view};
      const bool in_place = peer == rank && op.sends.contains(rank) &&
                            op.sends.at(rank).const_data_ptr() == view.const_data_ptr();
      if (!in_place) views.push_back(view);
    }
    return views;
  }

  // Whether the kernel has ended. An aborted one leaves NaN.
  bool step(Kernel& kernel) {
    if (aborted) {
      for (const Part& part : kernel.parts) std::ranges::for_each(outputs(part.op), fill_with_nan);
      return true;
    }
    if (!std::exchange(kernel.started, true)) {
      for (const Part& part : kernel.parts) send(part);
    }
    const bool arrived = std::ranges::all_of(kernel.parts, [&](const Part& part) {
      return std::ranges::all_of(
          part.incoming, [&](auto& in) { return exists(folder_ / in.second); });
    });
    for (int peer = 0; peer < size; peer++) {
      if (peer != rank) launch_order_with(processes_[peer]).check();
    }
    if (!arrived) return false;
    for (const Part& part : kernel.parts) receive(part);
    return true;
  }

  void send(const Part& part) {
    for (auto& [peer, name] : part.outgoing) {
      Tensor data =
          part.op.sends.contains(peer) ? part.op.sends.at(peer).contiguous() : at::empty({0});
      write(name, data.const_data_ptr(), data.nbytes());
    }
  }

  void receive(const Part& part) {
    const Operation& op = part.op;
    std::vector<Tensor> terms;
    for (auto& [peer, name] : part.incoming) {
      const size_t sent = file_size(folder_ / name);
      Tensor data = op.recvs.contains(peer) ? op.recvs.at(peer).new_empty(op.recvs.at(peer).sizes())
                                            : at::empty({0});
      if (sent == data.nbytes()) {
        std::ifstream(folder_ / name).read(static_cast<char*>(data.data_ptr()), sent);
      } else {
        fill_with_nan(data);
        timeline.report(
            c10::str(
                "Mismatched sizes. In ", op.name, ", rank ", rank, " expects ", data.nbytes(),
                " bytes from rank ", peer, ", which sent ", sent, "."));
      }
      remove(folder_ / name);
      if (!op.recvs.contains(peer)) continue;
      if (op.reduction) terms.push_back(data);
      else op.recvs.at(peer).copy_(data);
    }
    if (!terms.empty()) op.recvs.at(rank).copy_(reduce(terms, *op.reduction));
  }

  static Tensor reduce(const std::vector<Tensor>& terms, c10d::ReduceOp::RedOpType how) {
    using Op = c10d::ReduceOp;
    Tensor total = terms[0];
    for (const Tensor& term : c10::ArrayRef(terms).slice(1)) {
      if (how == Op::MAX) total = at::maximum(total, term);
      else if (how == Op::MIN) total = at::minimum(total, term);
      else if (how == Op::PRODUCT) total.mul_(term);
      else total.add_(term);
    }
    return how == Op::AVG ? total / int64_t(terms.size()) : total;
  }

  // A reader never sees half a file.
  void write(const std::string& name, const void* data, size_t bytes) {
    const auto partial = folder_ / (name + ".partial");
    std::ofstream file(partial);
    file.write(static_cast<const char*>(data), bytes);
    file.close();
    TORCH_CHECK(file, "Could not write ", partial);
    rename(partial, folder_ / name);
  }

  std::filesystem::path folder_;
  std::vector<pid_t> processes_;  // of the members, once all have joined
  std::map<std::string, long> message_counts_;
  long collective_count_ = 0;
};

}  // namespace sim
