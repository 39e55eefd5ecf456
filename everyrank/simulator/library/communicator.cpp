#include "communicator.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <set>
#include <thread>

#include "driver.h"

namespace simulator {
namespace {

// How often a wait looks for an abort, in milliseconds.
constexpr int kAbortCheck = 20;

char last_error[512];

// What a rank tells each peer when they connect.
struct Greeting {
  int rank;
  int gpu;
  size_t host;
};

size_t host_hash() {
  const char* id = getenv("NCCL_HOSTID");
  return std::hash<std::string>{}(id ? id : "");
}

sockaddr_un address_of(const std::string& id, int rank) {
  sockaddr_un address = {AF_UNIX, {}};
  const char* folder = getenv("EVERYRANK_SIMULATOR_SCRATCH");
  snprintf(address.sun_path, sizeof address.sun_path, "%s/%s.%d", folder, id.c_str(), rank);
  return address;
}

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// A transfer under way. The receiver names its call, then the sender names its own and sends the
// data. So no send can end before its receive has begun, however small it is.
class Progress {
 public:
  enum Status { kWaiting, kDone, kMismatch, kClosed };

  Progress(const Transfer& transfer, int socket) : transfer(transfer), socket(socket) {
    snprintf(my_call_, sizeof my_call_, "%s", transfer.call.c_str());
  }

  // Goes as far as it can without blocking.
  Status advance() {
    for (; step_ < kSteps; step_++, offset_ = 0) {
      const Step step = current();
      while (offset_ < step.size) {
        char* next = step.bytes + offset_;
        const size_t left = step.size - offset_;
        const ssize_t moved = step.writes ? send(socket, next, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                          : recv(socket, next, left, MSG_DONTWAIT);
        if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return kWaiting;
        if (moved <= 0) return kClosed;
        offset_ += moved;
      }
      if (step_ == 1 && strcmp(my_call_, their_call) != 0) return kMismatch;
    }
    return kDone;
  }

  pollfd awaited() { return {socket, static_cast<short>(current().writes ? POLLOUT : POLLIN), 0}; }

  const Transfer& transfer;
  const int socket;
  char their_call[96] = {};

 private:
  static constexpr int kSteps = 3;

  struct Step {
    bool writes;
    char* bytes;
    size_t size;
  };

  Step current() {
    const bool sends = transfer.direction == Transfer::kSend;
    const Step tell = {true, my_call_, sizeof my_call_};
    const Step hear = {false, their_call, sizeof their_call};
    if (step_ == 0) return sends ? hear : tell;
    if (step_ == 1) return sends ? tell : hear;
    return {sends, transfer.bytes, transfer.size};
  }

  char my_call_[sizeof their_call] = {};
  int step_ = 0;
  size_t offset_ = 0;
};

}  // namespace

void set_last_error(const std::string& message) {
  snprintf(last_error, sizeof last_error, "%s", message.c_str());
}

const char* last_error_message() { return last_error; }

Communicator::Communicator(std::string id, int size, int rank)
    : id(std::move(id)), size(size), rank(rank), gpu(physical_gpu(current_device())),
      peers_(size) {}

Communicator::~Communicator() {
  for (const Peer& peer : peers_) {
    if (peer.to >= 0) close(peer.to);
    if (peer.from >= 0) close(peer.from);
  }
}

void Communicator::connect() {
  const sockaddr_un mine = address_of(id, rank);
  const int listener = new_socket();
  if (bind(listener, reinterpret_cast<const sockaddr*>(&mine), sizeof mine) ||
      listen(listener, size)) {
    report(ncclSystemError, std::string(mine.sun_path) + ": " + strerror(errno));
    close(listener);
    return;
  }

  const Greeting me = {rank, gpu, host_hash()};
  for (int other = 0; other < size; other++) {
    const sockaddr_un theirs = address_of(id, other);
    const int to = peers_[other].to = new_socket();
    while (::connect(to, reinterpret_cast<const sockaddr*>(&theirs), sizeof theirs) && pause()) {
    }
    send(to, &me, sizeof me, MSG_NOSIGNAL);
  }

  int duplicate = -1;
  for (int greeted = 0; greeted < size && !aborted;) {
    pollfd caller = {listener, POLLIN, 0};
    if (poll(&caller, 1, kAbortCheck) <= 0) continue;
    const int from = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    Greeting them;
    if (recv(from, &them, sizeof them, MSG_WAITALL) != sizeof them) {
      close(from);
      continue;
    }
    peers_[them.rank].from = from;
    peers_[them.rank].on_this_host = them.host == me.host;
    if (them.rank != rank && them.host == me.host && them.gpu == gpu) duplicate = them.rank;
    greeted++;
  }
  close(listener);
  unlink(mine.sun_path);

  if (duplicate >= 0) {
    // NCCL's words before 2.30, then those since.
    report(ncclInvalidUsage, "Duplicate GPU detected : rank " + std::to_string(rank) +
                                 " and rank " + std::to_string(duplicate) +
                                 " both on CUDA device " + std::to_string(gpu) +
                                 ". Multiple Ranks are using the same GPU/Partition.");
  } else {
    state = aborted ? ncclInternalError : ncclSuccess;
  }
}

bool Communicator::exchange(const std::vector<Transfer>& transfers) {
  std::list<Progress> unfinished;
  for (const Transfer& transfer : transfers) {
    const Peer& peer = peers_[transfer.peer];
    unfinished.emplace_back(transfer, transfer.direction == Transfer::kSend ? peer.to : peer.from);
  }
  while (!aborted) {
    std::set<int> busy;  // a socket carries its transfers one after another
    std::vector<pollfd> awaited;
    for (auto it = unfinished.begin(); it != unfinished.end();) {
      if (busy.count(it->socket)) {
        ++it;
        continue;
      }
      const int peer = it->transfer.peer;
      switch (it->advance()) {
        case Progress::kDone:
          it = unfinished.erase(it);
          break;
        case Progress::kWaiting:
          busy.insert(it->socket);
          awaited.push_back(it->awaited());
          ++it;
          break;
        case Progress::kMismatch:
          // Real NCCL would hang or compute nonsense.
          report(ncclInvalidUsage, "Mismatched collectives: rank " + std::to_string(rank) +
                                       " calls " + it->transfer.call + ", and rank " +
                                       std::to_string(peer) + " calls " + it->their_call);
          fprintf(stderr, "simulated GPUs: %s\n", last_error);
          return hang();
        case Progress::kClosed:
          // Within a host NCCL uses shared memory, which gives no sign that a peer has gone.
          if (!peers_[peer].on_this_host) {
            report(ncclRemoteError, "Connection closed by remote peer " + std::to_string(peer));
          }
          return hang();
      }
    }
    if (unfinished.empty()) return true;
    poll(awaited.data(), awaited.size(), kAbortCheck);
  }
  return false;
}

bool Communicator::pause() {
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
  return !aborted;
}

// The stream stays stuck, so the program cannot go on with a result that never came.
bool Communicator::hang() {
  while (!aborted) std::this_thread::sleep_for(std::chrono::milliseconds(kAbortCheck));
  return false;
}

void Communicator::report(ncclResult_t error, const std::string& message) {
  set_last_error(message);
  state = error;
}

}  // namespace simulator
