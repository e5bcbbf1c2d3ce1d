#pragma once

#include <pthread.h>

#include <csignal>
#include <exception>
#include <string>
#include <thread>
#include <utility>

#include "base/log.h"

namespace gradwatch::shim {

// A thread that takes none of the job's signals, and whose errors end only itself. gRPC's threads
// inherit its mask.
template <class Body>
std::thread StartThread(const char* name, Body body) {
  return std::thread([name, body = std::move(body)] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), name);
    try {
      body();
    } catch (const std::exception& error) {
      Log(std::string("reporting has stopped after an internal error: ") + error.what());
    }
  });
}

}  // namespace gradwatch::shim
