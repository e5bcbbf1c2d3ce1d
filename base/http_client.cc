#include "base/http_client.h"

#include <arpa/inet.h>
#include <curl/curl.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/text.h"

namespace gradwatch {
namespace {

constexpr size_t kMaxUrlBytes = 2048;
constexpr long kConnectSeconds = 3;
constexpr long kSilentSeconds = 10;

template <auto kFree, class T>
auto Own(T* pointer) {
  return std::unique_ptr<T, decltype(kFree)>(pointer, kFree);
}

// Empty if the URL has no such part.
std::string PartOf(CURLU* url, CURLUPart part) {
  char* text = nullptr;
  return curl_url_get(url, part, &text, 0) == CURLUE_OK ? Own<curl_free>(text).get() : "";
}

// A password may have an @ in it, which libcurl would take for the end of the password.
std::string WithPasswordEscaped(const std::string& url) {
  const size_t last = url.rfind('@', url.find('/', url.find("//") + 2));
  if (last == std::string::npos) return url;
  return absl::StrReplaceAll(url.substr(0, last), {{"@", "%40"}}) + url.substr(last);
}

bool IsLoopback(const std::string& host) {
  in_addr address{};
  return host == "localhost" || host == "[::1]" ||
         (host.starts_with("127.") && inet_pton(AF_INET, host.c_str(), &address) == 1);
}

bool EnvironmentHasProxy() {
  const char* const names[] = {"https_proxy", "HTTPS_PROXY", "http_proxy", "all_proxy",
                               "ALL_PROXY"};
  return std::ranges::any_of(names, [](const char* name) { return !Variable(name).empty(); });
}

absl::Status StatusOf(CURLcode result, long code, const std::string& answer, bool proxied) {
  if (result == CURLE_COULDNT_CONNECT) {
    return absl::UnavailableError(proxied ? "no connection, or none to the proxy"
                                          : "no connection");
  }
  if (result == CURLE_PEER_FAILED_VERIFICATION) {
    return absl::UnavailableError("its certificate is not trusted; see SSL_CERT_FILE");
  }
  if (result != CURLE_OK) {
    return absl::UnavailableError(absl::StrCat("no answer (", curl_easy_strerror(result), ")"));
  }
  if (code >= 200 && code < 300) return absl::OkStatus();
  constexpr size_t kQuoted = 200;
  const std::string line = answer.substr(0, std::min(answer.find('\n'), kQuoted));
  const bool passing = code >= 500 || code == 407 || code == 408 || code == 429;
  return {passing       ? absl::StatusCode::kUnavailable
          : code == 404 ? absl::StatusCode::kNotFound
                        : absl::StatusCode::kFailedPrecondition,
          absl::StrCat("HTTP status ", code, line.empty() ? "" : ": ", Printable(line))};
}

}  // namespace

std::string UrlEncoded(const std::string& text) {
  return Own<curl_free>(curl_easy_escape(nullptr, text.c_str(), static_cast<int>(text.size())))
      .get();
}

struct HttpClient::State {
  std::string name;
  std::string url;
  Url parts;
  bool proxied = false;
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl{curl_easy_init(), curl_easy_cleanup};
  std::string token;
  std::atomic<bool> interrupted = false;
  std::string body;
  size_t max_bytes = 0;
  curl_off_t retry_after = 0;

  template <class Value>
  void Set(CURLoption option, Value value) {
    curl_easy_setopt(curl.get(), option, value);
  }

  static size_t Receive(char* data, size_t /*one*/, size_t size, State* state) {
    return state->body.append(data, size).size() <= state->max_bytes ? size : 0;
  }

  static int Abandons(State* state, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return state->interrupted ? 1 : 0;
  }

  // Returns the list of headers, which must outlive the request.
  curl_slist* Describe(const Request& request) {
    if (std::string_view(request.method) != "GET") {
      Set(CURLOPT_CUSTOMREQUEST, request.method);
      Set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
      Set(CURLOPT_POSTFIELDS, request.body.empty() ? "" : request.body.data());
    }
    if (request.login) {
      Set(CURLOPT_AWS_SIGV4, ("aws:amz:" + request.aws_scope).c_str());
      Set(CURLOPT_USERNAME, request.login->first.c_str());
      Set(CURLOPT_PASSWORD, request.login->second.c_str());
    }
    if (!request.authorities.empty()) Set(CURLOPT_CAINFO, request.authorities.c_str());
    curl_slist* headers = nullptr;
    for (const std::string& each : request.headers) {
      headers = curl_slist_append(headers, each.c_str());
    }
    Set(CURLOPT_HTTPHEADER, headers);
    return headers;
  }

  absl::StatusOr<std::string> Send(const Request& request, size_t limit) {
    std::string_view path = request.path;
    curl_easy_reset(curl.get());  // Its connection stays open.
    if (!path.empty() && url.ends_with('/')) path.remove_prefix(1);
    Set(CURLOPT_URL, (url + std::string(path)).c_str());
    if (!proxied) Set(CURLOPT_PROXY, "");
    Set(CURLOPT_NOSIGNAL, 1L);
    Set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
    Set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    Set(CURLOPT_LOW_SPEED_TIME, kSilentSeconds);
    Set(CURLOPT_USERAGENT, "gradwatch/" GRADWATCH_VERSION);
    Set(CURLOPT_WRITEFUNCTION, Receive);
    Set(CURLOPT_WRITEDATA, this);
    Set(CURLOPT_XFERINFOFUNCTION, Abandons);
    Set(CURLOPT_XFERINFODATA, this);
    Set(CURLOPT_NOPROGRESS, 0L);
    for (const auto& [variable, option] : {std::pair{"SSL_CERT_FILE", CURLOPT_CAINFO},
                                           {"SSL_CERT_DIR", CURLOPT_CAPATH},
                                           {"SSL_CERT_FILE", CURLOPT_PROXY_CAINFO},
                                           {"SSL_CERT_DIR", CURLOPT_PROXY_CAPATH}}) {
      if (const std::string value = Variable(variable); !value.empty()) Set(option, value.c_str());
    }
    if (!token.empty()) {
      Set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      Set(CURLOPT_XOAUTH2_BEARER, token.c_str());
    }
    const auto headers = Own<curl_slist_free_all>(Describe(request));
    max_bytes = limit;
    const CURLcode result = curl_easy_perform(curl.get());
    long code = 0;
    curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &code);
    curl_easy_getinfo(curl.get(), CURLINFO_RETRY_AFTER, &retry_after);
    std::string answer = std::exchange(body, {});
    long tunnel = 0;
    curl_easy_getinfo(curl.get(), CURLINFO_HTTP_CONNECTCODE, &tunnel);
    if (result != CURLE_OK && tunnel >= 300) {
      return absl::UnavailableError(absl::StrCat("the proxy answered with HTTP status ", tunnel));
    }
    if (code >= 300 && request.quote != nullptr) answer = request.quote(answer);
    GW_RETURN_IF_ERROR(StatusOf(result, code, answer, proxied));
    return answer;
  }
};

absl::StatusOr<std::unique_ptr<HttpClient>> HttpClient::For(const std::string& url,
                                                            const std::string& token, Proxy proxy) {
  [[maybe_unused]] static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  const auto parts = Own<curl_url_cleanup>(curl_url());
  if (url.size() > kMaxUrlBytes || !(url.starts_with("http://") || url.starts_with("https://")) ||
      curl_url_set(parts.get(), CURLUPART_URL, WithPasswordEscaped(url).c_str(), 0) != CURLUE_OK) {
    return absl::InvalidArgumentError("it is not a URL such as http://HOST:PORT/PATH");
  }
  const auto part = [&](CURLUPart which) { return PartOf(parts.get(), which); };
  auto state = std::make_unique<State>();
  state->name = absl::StrCat(part(CURLUPART_SCHEME), "://", part(CURLUPART_HOST),
                             part(CURLUPART_PORT).empty() ? "" : ":", part(CURLUPART_PORT));
  state->url = part(CURLUPART_URL);
  state->parts = {absl::AsciiStrToLower(part(CURLUPART_HOST)), part(CURLUPART_PATH),
                  part(CURLUPART_QUERY)};
  state->proxied =
      proxy == Proxy::kFromEnvironment && EnvironmentHasProxy() && !IsLoopback(state->parts.host);
  state->token = token;
  return std::unique_ptr<HttpClient>(new HttpClient(std::move(state)));
}

HttpClient::HttpClient(std::unique_ptr<State> state) : state_(std::move(state)) {}
HttpClient::~HttpClient() = default;

absl::StatusOr<std::string> HttpClient::Send(const Request& request) {
  return state_->Send(request, kMaxResponseBytes);
}

double HttpClient::retry_after() const { return static_cast<double>(state_->retry_after); }

absl::Status HttpClient::PostJson(const std::string& path, const std::string& body) {
  constexpr size_t kMaxReplyBytes = size_t{1} << 20;
  return state_->Send({"POST", path, body, {"Content-Type: application/json"}}, kMaxReplyBytes)
      .status();
}

void HttpClient::Interrupt() { state_->interrupted = true; }

const std::string& HttpClient::name() const { return state_->name; }

const HttpClient::Url& HttpClient::url() const { return state_->parts; }

}  // namespace gradwatch
