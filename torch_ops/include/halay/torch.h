#pragma once

// All of Halay for LibTorch, and LibTorch itself. The headers in halay/torch/ compile faster.

#include <halay/runtime.h>
#include <halay/torch/collectives.h>
#include <halay/torch/distributed.h>
#include <halay/torch/elastic.h>
#include <halay/torch/objects.h>
#include <halay/torch/optimizer.h>
#include <halay/torch/replicas.h>
#include <halay/torch/sampler.h>
#include <halay/torch/shared_memory.h>
#include <halay/torch/sync_batch_norm.h>
#include <torch/torch.h>
