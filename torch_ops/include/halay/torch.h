#pragma once

// All of Halay for LibTorch, and LibTorch itself. The headers in halay/torch/ compile faster.

#include <halay/runtime.h>
#include <halay/torch/collectives.h>
#include <halay/torch/optimizer.h>
#include <torch/torch.h>
