#include <halay/torch.h>

int main() {
  halay::init();
  auto sum = halay::allreduce(torch::tensor(halay::rank() + 1), {.op = halay::Sum});
  if (halay::rank() == 0)
    std::cout << "sum over " << halay::size() << " ranks: " << sum.item() << '\n';
}
