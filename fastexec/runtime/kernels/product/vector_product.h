// A small matrix times a vector.
//
// In a loop or a network of batch 1, the next instruction waits for such a product. So these loops keep the chain of
// dependent instructions short, and store whole vectors, which the next load can take straight from the store.

#pragma once

#include "product/product.h"

namespace fastexec::products {

// Returns null unless the product has one row or one column, is small, and has a layout that these loops can take.
std::unique_ptr<Kernel> prepare_vector_product(const Problem& problem);

}  // namespace fastexec::products
