/* A PyTorch pluggable allocator that hands out addresses with no memory behind them.
 *
 * It includes no CUDA or torch header and finds the driver at run time, so that any C compiler builds it. */

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

typedef int (*address_reserve_fn)(uint64_t *address, size_t size, size_t alignment, uint64_t hint, uint64_t flags);
typedef int (*address_free_fn)(uint64_t address, size_t size);

static address_reserve_fn address_reserve;
static address_free_fn address_free;

__attribute__((constructor)) static void find_driver(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver) {
    address_reserve = (address_reserve_fn)dlsym(driver, "cuMemAddressReserve");
    address_free = (address_free_fn)dlsym(driver, "cuMemAddressFree");
  }
}

/* Torch reports NULL as an out-of-memory error. It rounds sizes up to 2 MiB, as the driver requires. */
void *vattn_reserve(size_t size, int device, void *stream) {
  (void)device, (void)stream;
  uint64_t address = 0;
  if (!address_reserve || address_reserve(&address, size, 0, 0, 0) != 0) return NULL;
  return (void *)address;
}

void vattn_unreserve(void *address, size_t size, int device, void *stream) {
  (void)device, (void)stream;
  address_free((uint64_t)address, size);
}
