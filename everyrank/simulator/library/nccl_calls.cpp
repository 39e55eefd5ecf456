// NCCL's collectives, sends and receives. Each is put on its stream, and returns at once.
#include <map>
#include <set>

#include "communicator.h"
#include "log.h"
#include "memory.h"
#include "reductions.h"

using namespace simulator;

namespace {

struct Call {
  std::vector<Transfer> transfers;
  // What is left to do when the transfers have ended, if anything.
  std::function<void()> finish;
};

// The calls since ncclGroupStart. Those on one communicator and stream progress together.
thread_local int group_depth = 0;
thread_local std::map<std::pair<ncclComm_t, Stream*>, std::vector<Call>> group;
thread_local std::set<cudaStream_t> hollow_group;

// In hollow mode a call moves nothing. The end of its group logs one launch for each stream.
ncclResult_t submit_hollow(cudaStream_t stream) {
  ncclGroupStart();
  hollow_group.insert(stream);
  return ncclGroupEnd();
}

void launch(std::shared_ptr<Communicator> communicator, Stream& stream, std::vector<Call> calls) {
  stream.follow(communicator->last_call);

  // The marker keeps its task alive, so the task lets go of the communicator and its buffers.
  communicator->last_call = stream.enqueue([communicator, calls = std::move(calls)]() mutable {
    std::vector<Transfer> transfers;
    for (const Call& call : calls) {
      transfers.insert(transfers.end(), call.transfers.begin(), call.transfers.end());
    }
    if (communicator->exchange(transfers)) {
      for (const Call& call : calls) {
        if (call.finish) call.finish();
      }
    }
    calls.clear();
    communicator.reset();
  });
}

ncclResult_t submit(ncclComm_t handle, cudaStream_t stream, Call call) {
  if (hollow()) return submit_hollow(stream);
  if (handle->shared->state == ncclInProgress) {
    set_last_error("The communicator was used before its initialization had ended.");
    return ncclInvalidArgument;
  }
  ncclGroupStart();
  group[{handle, &Stream::of(stream)}].push_back(std::move(call));
  return ncclGroupEnd();
}

std::string describe(const char* name, size_t count, ncclDataType_t type, std::string more = "") {
  return std::string(name) + "(" + std::to_string(count) + " x " + name_of(type) + more + ")";
}

std::string with_root(int root) { return ", root " + std::to_string(root); }

// Which bytes go to a peer, or where its bytes land. Null is none.
using Place = std::function<char*(int peer)>;

Place whole(const void* buffer) {
  return [=](int) { return bytes_at(buffer); };
}

Place slices(const void* buffer, size_t size) {
  return [=](int peer) { return bytes_at(buffer) + peer * size; };
}

Place only_for(int root, Place place) {
  return [=](int peer) { return peer == root ? place(peer) : nullptr; };
}

Place only_if(bool condition, Place place) {
  return [=](int peer) { return condition ? place(peer) : nullptr; };
}

// Every pair of ranks trades a message, if only an empty one, so every mismatch is seen.
Call collective(ncclComm_t handle, const std::string& name, size_t size, Place from, Place to) {
  Call call;
  for (int peer = 0; peer < handle->shared->size; peer++) {
    call.transfers.push_back({Transfer::kSend, peer, name, from(peer), from(peer) ? size : 0});
    call.transfers.push_back({Transfer::kReceive, peer, name, to(peer), to(peer) ? size : 0});
  }
  return call;
}

constexpr int kEveryRank = -1;

ncclResult_t reduction(const char* name, Place from, void* result, size_t count,
                       ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t handle,
                       cudaStream_t stream) {
  if (hollow()) return submit_hollow(stream);
  if (!can_reduce(type, op)) {
    set_last_error("The simulator lacks this reduction.");
    return ncclInvalidArgument;
  }
  const int ranks = handle->shared->size;
  const size_t size = count * size_of(type);
  const bool receives = root == kEveryRank || root == handle->shared->rank;
  const std::shared_ptr<char[]> parts(new char[receives ? ranks * size : 0]);
  const std::string details =
      std::string(", ") + name_of(op) + (root == kEveryRank ? "" : with_root(root));
  Call call = collective(handle, describe(name, count, type, details), size, from,
                         only_if(receives, slices(parts.get(), size)));
  if (receives) {
    call.finish = [=] { reduce(bytes_at(result), parts.get(), ranks, count, type, op); };
  }
  return submit(handle, stream, std::move(call));
}

ncclResult_t point_to_point(Transfer::Direction direction, const void* buffer, size_t count,
                            ncclDataType_t type, int peer, ncclComm_t handle, cudaStream_t stream) {
  if (hollow()) return submit_hollow(stream);
  if (peer < 0 || peer >= handle->shared->size) return ncclInvalidArgument;
  const std::string name = describe("send/recv", count, type);
  const Transfer transfer = {direction, peer, name, bytes_at(buffer), count * size_of(type)};
  return submit(handle, stream, {{transfer}, nullptr});
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth > 0) return ncclSuccess;
  for (auto& [where, calls] : group) launch(where.first->shared, *where.second, std::move(calls));
  group.clear();
  for (cudaStream_t stream : hollow_group) log_entry(kNcclLaunch, stream);
  hollow_group.clear();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return point_to_point(Transfer::kSend, from, count, type, peer, handle, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return point_to_point(Transfer::kReceive, to, count, type, peer, handle, stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return reduction("all_reduce", whole(from), to, count, type, op, kEveryRank, handle, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t handle, cudaStream_t stream) {
  const Place source = only_for(root, whole(from));
  return reduction("reduce", source, to, count, type, op, root, handle, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  const Place source = slices(from, count * size_of(type));
  return reduction("reduce_scatter", source, to, count, type, op, kEveryRank, handle, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  const std::string name = describe("broadcast", count, type, with_root(root));
  const Place source = only_if(handle->shared->rank == root, whole(from));
  const Place target = only_for(root, whole(to));
  return submit(handle, stream, collective(handle, name, count * size_of(type), source, target));
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root,
                       ncclComm_t handle, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, handle, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  const size_t size = count * size_of(type);
  const std::string name = describe("all_gather", count, type);
  return submit(handle, stream, collective(handle, name, size, whole(from), slices(to, size)));
}

ncclResult_t ncclGather(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                        ncclComm_t handle, cudaStream_t stream) {
  const size_t size = count * size_of(type);
  const std::string name = describe("gather", count, type, with_root(root));
  const Place source = only_for(root, whole(from));
  const Place target = only_if(handle->shared->rank == root, slices(to, size));
  return submit(handle, stream, collective(handle, name, size, source, target));
}

ncclResult_t ncclScatter(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                         ncclComm_t handle, cudaStream_t stream) {
  const size_t size = count * size_of(type);
  const std::string name = describe("scatter", count, type, with_root(root));
  const Place source = only_if(handle->shared->rank == root, slices(from, size));
  const Place target = only_for(root, whole(to));
  return submit(handle, stream, collective(handle, name, size, source, target));
}

ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type,
                          ncclComm_t handle, cudaStream_t stream) {
  const size_t size = count * size_of(type);
  const std::string name = describe("all_to_all", count, type);
  const Place source = slices(from, size);
  return submit(handle, stream, collective(handle, name, size, source, slices(to, size)));
}

}  // extern "C"
