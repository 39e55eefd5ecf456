// The ranks of one NCCL communicator, with a Unix socket from each to each, itself included.
#pragma once

#include <nccl.h>

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "streams.h"

namespace simulator {

// One message, to or from one peer.
struct Transfer {
  enum Direction { kSend, kReceive };

  Direction direction;
  int peer;
  // The call that it is part of. The two ends must agree on it.
  std::string call;
  char* bytes;
  size_t size;
};

class Communicator {
 public:
  Communicator(std::string id, int size, int rank);
  ~Communicator();

  // Returns when every rank has called it, or after an abort. The result is in `state`.
  void connect();

  // Makes all the transfers progress together, and says whether they were completed. A send ends
  // only after its receive has begun. After an error it returns at the abort, and not before.
  bool exchange(const std::vector<Transfer>& transfers);

  const std::string id;
  const int size;
  const int rank;
  const int gpu;
  std::atomic<ncclResult_t> state{ncclInProgress};
  std::atomic<bool> aborted{false};
  // NCCL runs a communicator's calls in order, even when they are on different streams.
  Marker last_call;
  int splits = 0;

 private:
  struct Peer {
    int to = -1;
    int from = -1;
    bool on_this_host = true;
  };

  bool pause();
  bool hang();
  void report(ncclResult_t error, const std::string& message);

  std::vector<Peer> peers_;
};

// For ncclGetLastError.
void set_last_error(const std::string& message);
const char* last_error_message();

}  // namespace simulator

// The handle that torch holds. Queued calls share the communicator, so they outlive an abort.
struct ncclComm {
  std::shared_ptr<simulator::Communicator> shared;
};
