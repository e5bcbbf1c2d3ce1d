#include "daemon/cli/options.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/store/mounts.h"
#include "proto/tls.h"

namespace gradwatch::daemon {
namespace {

absl::Status Wrong(const char* flag, const char* wanted, const std::string& given) {
  return absl::InvalidArgumentError(absl::StrCat(flag, " takes ", wanted, ", not '", given, "'"));
}

// The URL goes into chat messages as it is, with a query after it.
absl::Status CheckUrl(const char* flag, const std::string& url) {
  if (url.empty() || (HttpClient::For(url).ok() && url.size() <= Home::kMaxUrlBytes &&
                      std::ranges::all_of(url, absl::ascii_isgraph) &&
                      url.find_first_of("?#&<>|") == std::string::npos)) {
    return absl::OkStatus();
  }
  return Wrong(flag, "a URL with no query, such as https://node-7.example/", url);
}

absl::Status CheckIngest(const ServeOptions& options, IngestServer::Options& ingest) {
  const auto address =
      Address::OfDaemon(options.listen.empty() ? std::nullopt : std::optional(options.listen));
  if (!address.ok()) return address.status();
  ingest = {.address = *address,
            .insecure = options.listen_insecure,
            .max_bytes_per_second = options.max_bytes_per_second};
  ingest.address.tls = options.listen_tls;
  const std::string& mode = options.socket_mode;
  if (mode.empty()) return absl::OkStatus();
  if (!address->is_unix()) return absl::InvalidArgumentError("--socket-mode is for unix:PATH");
  const char* const end = mode.data() + mode.size();
  const auto [stop, error] = std::from_chars(mode.data(), end, ingest.socket_mode, 8);
  if (stop == end && error == std::errc() && (ingest.socket_mode & ~066) == 0600) {
    return absl::OkStatus();
  }
  return Wrong("--socket-mode", "600, 660 or 666", mode);
}

}  // namespace

absl::StatusOr<HttpServer::Options> HttpOptionsOf(const ServeOptions& options) {
  const auto address = Address::Parse(options.http.empty() ? kDefaultHttp : options.http);
  if (!address.ok() || address->is_unix()) return Wrong("--http", "HOST:PORT", options.http);
  const absl::StatusOr<std::string> token = ReadToken(options.token_file);
  if (!token.ok()) return token.status();
  GW_RETURN_IF_ERROR(CheckUrl("--page-url", options.page_url));
  GW_RETURN_IF_ERROR(CheckUrl("--docs-url", options.docs_url));
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  HttpServer::Options http{
      .address = *address,
      .token = *token,
      .metrics_only = options.metrics_only,
      .home = {.host = Printable(host.data()), .page = options.page_url, .docs = options.docs_url}};
  http.address.tls = options.http_tls;
  return http;
}

absl::StatusOr<std::string> DefaultDataFolder() {
  const std::string state = Variable("XDG_STATE_HOME");
  const std::string home = Variable("HOME");
  const std::string folder =
      (state.empty() ? (home.empty() ? "." : home) + "/.local/state" : state) + "/gradwatch";
  if (!NetworkFileSystemOf(folder)) return folder;
  // Homes on a cluster are usually on a network file system, and `run` must not keep a job from
  // starting because of that.
  const Address local{.path = PrivateFolder() + "/data"};
  MakeFolder(PrivateFolder()).IgnoreError();
  GW_RETURN_IF_ERROR(local.CheckPrivate());
  return local.path;
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  if (path.empty()) return "";
  absl::StatusOr<std::string> token = ReadSecret(path);
  if (!token.ok()) return token;
  absl::StripAsciiWhitespace(&*token);
  constexpr size_t kMaxBytes = 4096;
  if (token->empty() || token->size() > kMaxBytes ||
      !std::all_of(token->begin(), token->end(), absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(
        absl::StrCat(path, " must hold one token of up to ", kMaxBytes, " visible characters"));
  }
  return token;
}

absl::StatusOr<CheckedOptions> CheckedOptions::From(const ServeOptions& options) {
  CheckedOptions checked;
  GW_RETURN_IF_ERROR(CheckIngest(options, checked.ingest));
  absl::StatusOr<HttpServer::Options> http = HttpOptionsOf(options);
  if (!http.ok()) return http.status();
  checked.http = *std::move(http);
  const absl::StatusOr<std::string> folder =
      options.data.empty() ? DefaultDataFolder() : options.data;
  if (!folder.ok()) return folder.status();
  checked.http.data_folder = *folder;
  absl::StatusOr<Config> config = Config::Load(options.config);
  if (!config.ok()) return config.status();
  checked.config = *std::move(config);
  if (options.stall_after) checked.config.SetForAllJobs("stall_after", *options.stall_after);
  checked.linger = options.linger.value_or(0);
  return checked;
}

}  // namespace gradwatch::daemon
