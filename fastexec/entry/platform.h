// What Linux and macOS tell of a thread in different ways.

#pragma once

#include <pthread.h>
#include <unistd.h>

#include <cstdint>

#ifdef __linux__
#include <sys/syscall.h>
#endif

namespace fastexec {

inline bool is_main_thread() {
#ifdef __APPLE__
  return pthread_main_np() != 0;
#else
  return syscall(SYS_gettid) == getpid();
#endif
}

// The lowest address of this thread's stack, or 0 if that cannot be told.
inline uintptr_t bottom_of_stack() {
#ifdef __APPLE__
  return reinterpret_cast<uintptr_t>(pthread_get_stackaddr_np(pthread_self())) -
         pthread_get_stacksize_np(pthread_self());
#else
  pthread_attr_t attributes;
  void* address = nullptr;
  size_t bytes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return 0;
  pthread_attr_getstack(&attributes, &address, &bytes);
  pthread_attr_destroy(&attributes);
  return reinterpret_cast<uintptr_t>(address);
#endif
}

}  // namespace fastexec
