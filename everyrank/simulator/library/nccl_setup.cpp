// NCCL's calls that make, inspect and end communicators.
#include <cstdio>
#include <random>
#include <thread>

#include "communicator.h"
#include "driver.h"
#include "log.h"

using namespace simulator;

namespace {

ncclResult_t create(ncclComm_t* handle, const std::string& id, int size, int rank, bool blocking) {
  if (initialize() != cudaSuccess) return ncclUnhandledCudaError;
  open_context(current_device());
  const auto communicator = std::make_shared<Communicator>(id, size, rank);
  *handle = new ncclComm{communicator};
  if (hollow()) return communicator->state = ncclSuccess;
  if (!blocking) {
    std::thread([communicator] { communicator->connect(); }).detach();
    return ncclInProgress;
  }
  communicator->connect();
  return communicator->state;
}

}  // namespace

extern "C" {

const char* ncclGetLastError(ncclComm_t) { return last_error_message(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::random_device random;
  snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int size, ncclUniqueId id, int rank) {
  return create(handle, id.internal, size, rank, true);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return create(handle, id.internal, size, rank, !config || config->blocking != 0);
}

// It blocks even on a non-blocking communicator.
ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* child,
                           ncclConfig_t*) {
  struct Member {
    int color, key, rank;
  };
  const auto parent = handle->shared;
  if (hollow()) {  // only the peers could tell the child's size, and nothing needs it
    *child = nullptr;
    return color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : create(child, "", parent->size, key, true);
  }
  Member me = {color, key, parent->rank};
  std::vector<Member> members(parent->size);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < parent->size; peer++) {
    char* theirs = reinterpret_cast<char*>(&members[peer]);
    transfers.push_back({Transfer::kSend, peer, "split", reinterpret_cast<char*>(&me), sizeof me});
    transfers.push_back({Transfer::kReceive, peer, "split", theirs, sizeof me});
  }
  wait_for(parent->last_call);
  if (!parent->exchange(transfers)) return ncclInternalError;

  const std::string lineage =
      parent->id + "/" + std::to_string(parent->splits++) + "/" + std::to_string(color);
  *child = nullptr;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  int size = 0, rank = 0;
  for (const Member& other : members) {
    if (other.color != color) continue;
    size++;
    rank += std::pair(other.key, other.rank) < std::pair(key, me.rank);
  }
  return create(child, std::to_string(std::hash<std::string>{}(lineage)), size, rank, true);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* error) {
  *error = handle->shared ? handle->shared->state.load() : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t handle, int* size) {
  *size = handle->shared->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t handle, int* rank) {
  *rank = handle->shared->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  wait_for(handle->shared->last_call);
  return ncclSuccess;
}

// The handle stays, because torch polls it after an abort.
ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  ncclCommFinalize(handle);
  handle->shared.reset();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (handle && handle->shared) {
    handle->shared->aborted = true;
    handle->shared.reset();
  }
  return ncclSuccess;
}

}  // extern "C"
