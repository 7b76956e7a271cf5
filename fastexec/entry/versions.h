// For each dict, a word that changes whenever its keys or values do, and never comes back.

#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstdint>
#include <memory>
#include <unordered_map>

namespace fastexec {

// The word of a watched dict lives as long as this does. Null if the dict cannot be watched.
using Version = std::shared_ptr<const uint64_t>;

#if PY_VERSION_HEX < 0x030C0000

inline Version version_of(PyObject* dict) {
  return Version(Version(), &reinterpret_cast<PyDictObject*>(dict)->ma_version_tag);
}

#else

// Never destroyed, since dicts die until the very end of the process.
inline auto& watched_dicts = *new std::unordered_map<PyObject*, std::shared_ptr<uint64_t> >;

inline int note_change(PyDict_WatchEvent event, PyObject* dict, PyObject*, PyObject*) {
  const auto found = watched_dicts.find(dict);
  if (found == watched_dicts.end()) return 0;
  ++*found->second;
  if (event == PyDict_EVENT_DEALLOCATED) watched_dicts.erase(found);
  return 0;
}

inline Version version_of(PyObject* dict) {
  static const int watcher = PyDict_AddWatcher(note_change);  // an interpreter has only a few
  // From 3.13 on, a split dict may view values that lie in its object, whose attributes change with no event.
  if (PY_VERSION_HEX >= 0x030D0000 && reinterpret_cast<PyDictObject*>(dict)->ma_values) return nullptr;
  if (watcher < 0 || PyDict_Watch(watcher, dict) < 0) {
    PyErr_Clear();
    return nullptr;
  }
  auto& version = watched_dicts[dict];
  if (!version) version = std::make_shared<uint64_t>(0);
  return version;
}

#endif

}  // namespace fastexec
