// What a tensor's dispatch keys tell about its memory.

#pragma once

#include <c10/core/TensorImpl.h>

namespace fastexec {

// A program is recorded below these keys, and has its own casts and version bumps.
inline constexpr c10::DispatchKeySet kRecordedKeys =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;

// A tensor with one of these is conjugated or negated only when it is read.
inline constexpr c10::DispatchKeySet kLazyKeys({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});

// The keys that tell a tensor's device and layout, and whether it is a wrapper, lazy or all zero.
inline c10::DispatchKeySet keys_of(const c10::TensorImpl* tensor) { return tensor->key_set() - kRecordedKeys; }

// Whether it is dense, and has no lazy bits and no names.
inline bool is_plain_on_cpu(const c10::TensorImpl* tensor) {
  return keys_of(tensor) == c10::DispatchKeySet(c10::DispatchKey::CPU);
}

}  // namespace fastexec
