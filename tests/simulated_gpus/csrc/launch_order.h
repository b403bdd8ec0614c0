// Checks that every two processes launch the collectives that they share alike, and in one order.
//
// Each appends a line for every launch to a file that the other reads. A collective that only one
// has launched is no error here: on NCCL it is a hang.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "timeline.h"

namespace sim {

inline std::filesystem::path shared_folder() { return environment("SIMULATED_GPUS_FOLDER"); }

class LaunchOrder {
 public:
  explicit LaunchOrder(pid_t peer)
      : peer_(peer), outgoing_(log_path(getpid(), peer), std::ios::app) {}

  // `id` is the same in both processes, and has no spaces.
  void launched(const std::string& id, const std::string& signature) {
    outgoing_ << id + " " + signature + "\n" << std::flush;
    add(kOurs, id, signature);
  }

  void check() {
    if (!incoming_.is_open()) incoming_.open(log_path(peer_, getpid()));
    incoming_.clear();
    for (std::string part; std::getline(incoming_, part);) {
      line_ += part;
      if (incoming_.eof()) break;  // the rest of this line is still being written
      const size_t space = line_.find(' ');
      add(kTheirs, line_.substr(0, space), line_.substr(space + 1));
      line_.clear();
    }
  }

 private:
  enum Side { kOurs, kTheirs };

  struct Collective {
    long position[2] = {};  // among each side's launches, from 1
    std::string signature[2];
  };

  static std::filesystem::path log_path(pid_t from, pid_t to) {
    return shared_folder() / c10::str("launches-", from, "-", to);
  }

  void add(Side side, const std::string& id, const std::string& signature) {
    Collective& next = unmatched_[id];
    next.position[side] = ++launches_[side];
    next.signature[side] = signature;
    if (!next.position[1 - side]) return;
    const std::string& ours = next.signature[kOurs];
    if (ours != next.signature[kTheirs]) {
      timeline.report(
          c10::str(
              "Mismatched collectives. This process launched ", ours, ", but process ", peer_,
              " launched ", next.signature[kTheirs], "."));
    } else if (next.position[1 - side] < latest_.position[1 - side]) {
      timeline.report(
          c10::str(
              "Collectives were launched in different orders, which can deadlock NCCL. ",
              side == kOurs ? "This process" : c10::str("Process ", peer_), " launched ",
              latest_.signature[kOurs], " and then ", ours, ", but ",
              side == kOurs ? c10::str("process ", peer_) : "this process", " did the reverse."));
    }
    latest_ = next;
    unmatched_.erase(id);
  }

  pid_t peer_;
  std::ofstream outgoing_;
  std::ifstream incoming_;
  std::string line_;
  long launches_[2] = {};
  std::map<std::string, Collective> unmatched_;
  Collective latest_;  // that both have launched
};

inline LaunchOrder& launch_order_with(pid_t peer) {
  static auto& orders = *new std::map<pid_t, LaunchOrder>;
  return orders.try_emplace(peer, peer).first->second;
}

}  // namespace sim
