// Both ends of `--from`: a StoreSource's questions, asked of a daemon over HTTP.
//
//   GET /api/v1/store/QUESTION?attempt=&sequence=&limit=
//
// The answer is CBOR: {"store_version": 1, "rows": [[value, ...], ...]}, with text as bytes.
#pragma once

#include <memory>
#include <string>

#include "base/http_client.h"
#include "daemon/store/source.h"

namespace gradwatch::daemon {

inline constexpr char kStoreRoute[] = "/api/v1/store/";

absl::StatusOr<std::string> AnswerFrom(StoreSource& source, const Question& question,
                                       const StoreSource::Arguments& arguments);

std::unique_ptr<StoreSource> SourceOf(std::unique_ptr<HttpClient> daemon);

}  // namespace gradwatch::daemon
