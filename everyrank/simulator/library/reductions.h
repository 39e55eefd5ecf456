// NCCL's data types, and the arithmetic of its reductions.
#pragma once

#include <nccl.h>

namespace simulator {

size_t size_of(ncclDataType_t type);
const char* name_of(ncclDataType_t type);
const char* name_of(ncclRedOp_t op);
bool can_reduce(ncclDataType_t type, ncclRedOp_t op);

// `parts` holds `count` elements from each rank, one rank after another. They are combined in that
// order and in their own precision, so every rank gets the same bits.
void reduce(char* result, const char* parts, int ranks, size_t count, ncclDataType_t type,
            ncclRedOp_t op);

}  // namespace simulator
