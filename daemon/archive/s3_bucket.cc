#include <openssl/sha.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/http_client.h"
#include "base/text.h"
#include "daemon/archive/bucket.h"

namespace gradwatch::daemon {
namespace {

// What lies between each <TAG> and its </TAG>.
std::vector<std::string> Elements(const std::string& xml, const std::string& tag) {
  std::vector<std::string> found;
  const std::string start = "<" + tag + ">";
  for (size_t at = xml.find(start); at != std::string::npos; at = xml.find(start, at)) {
    at += start.size();
    found.push_back(xml.substr(at, xml.find("</" + tag + ">", at) - at));
  }
  return found;
}

// The rest of S3's error may repeat the request's key and token.
std::string CodeIn(const std::string& answer) {
  const std::vector<std::string> codes = Elements(answer, "Code");
  return codes.empty() || !std::ranges::all_of(codes[0], absl::ascii_isalpha) ? "" : codes[0];
}

std::string Sha256(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

std::string FirstSet(std::initializer_list<const char*> variables, const char* otherwise) {
  const auto* const set =
      std::ranges::find_if(variables, [](const char* name) { return !Variable(name).empty(); });
  return set == variables.end() ? otherwise : Variable(*set);
}

class InS3 final : public Bucket {
 public:
  // `root` is the bucket's path on the server, and ends in a slash. `prefix` ends in a slash too,
  // unless it is empty.
  InS3(std::unique_ptr<HttpClient> server, std::string name, std::string root, std::string prefix,
       std::string region)
      : server_(std::move(server)),
        name_(std::move(name)),
        root_(std::move(root)),
        prefix_(std::move(prefix)),
        region_(std::move(region)) {}

  std::string name() const override { return name_; }

  absl::Status Put(const std::string& key, std::string_view bytes) override {
    return Send("PUT", PathOf(key), bytes).status();
  }

  absl::StatusOr<std::string> Get(const std::string& key) override {
    return Send("GET", PathOf(key));
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder, size_t most) override {
    constexpr size_t kPage = 1000;
    const std::string prefix = prefix_ + folder + (folder.empty() ? "" : "/");
    std::vector<std::string> names;
    for (std::string next; names.size() < most;) {
      // The parameters are in the order in which they are signed.
      const absl::StatusOr<std::string> page =
          Send("GET", absl::StrCat(root_, "?", next, "delimiter=%2F&list-type=2&max-keys=",
                                   std::min(most, kPage), "&prefix=", UrlEncoded(prefix)));
      if (!page.ok()) return absl::UnavailableError(page.status().message());
      if (page->find("<ListBucketResult") == std::string::npos) {
        return absl::UnavailableError("its answer is not that of S3");
      }
      const size_t known = names.size();
      std::vector<std::string> keys = Elements(*page, "Key");
      for (const std::string& each : Elements(*page, "CommonPrefixes")) {
        for (const std::string& inner : Elements(each, "Prefix")) {
          keys.push_back(inner.substr(0, inner.size() - 1));
        }
      }
      for (const std::string& key : keys) {
        std::string name = key.substr(key.rfind('/') + 1);
        if (!name.empty() && !name.starts_with('.')) names.push_back(std::move(name));
      }
      const std::vector<std::string> token = Elements(*page, "NextContinuationToken");
      if (token.empty() || token[0].empty() || (names.size() == known && keys.empty())) break;
      next = absl::StrCat(
          "continuation-token=", UrlEncoded(absl::StrReplaceAll(token[0], {{"&amp;", "&"}})), "&");
    }
    std::ranges::sort(names);
    names.resize(std::min(names.size(), most));
    return names;
  }

  absl::Status Delete(const std::string& key) override {
    return Send("DELETE", PathOf(key)).status();
  }

 private:
  std::string PathOf(const std::string& key) const {
    return root_ + absl::StrReplaceAll(UrlEncoded(prefix_ + key), {{"%2F", "/"}});
  }

  absl::StatusOr<std::string> Send(const char* method, std::string path,
                                   std::string_view body = {}) {
    HttpClient::Request request{.method = method,
                                .path = std::move(path),
                                .body = body,
                                .headers = {"x-amz-content-sha256: " + Sha256(body),
                                            "Content-Type: application/octet-stream"},
                                .aws_scope = region_ + ":s3",
                                .authorities = Variable("AWS_CA_BUNDLE"),
                                .quote = CodeIn};
    if (const std::string key = Variable("AWS_ACCESS_KEY_ID"); !key.empty()) {
      request.login = {key, Variable("AWS_SECRET_ACCESS_KEY")};
    }
    if (const std::string token = Variable("AWS_SESSION_TOKEN"); !token.empty()) {
      request.headers.push_back("x-amz-security-token: " + token);
    }
    absl::StatusOr<std::string> answer = server_->Send(request);
    if (!absl::IsFailedPrecondition(answer.status()) || request.login) return answer;
    return absl::FailedPreconditionError(absl::StrCat(
        answer.status().message(), "; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"));
  }

  const std::unique_ptr<HttpClient> server_;
  const std::string name_, root_, prefix_, region_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Bucket>> S3Bucket(const std::string& bucket_and_prefix) {
  const std::vector<std::string> parts = absl::StrSplit(bucket_and_prefix, '/', absl::SkipEmpty());
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
  };
  // The place is not quoted, since it may have a password in it.
  if (parts.empty() || !std::ranges::all_of(parts[0], is_plain) ||
      std::ranges::count(parts, "..") + std::ranges::count(parts, ".") > 0) {
    return absl::InvalidArgumentError(
        "an archive in S3 is s3://BUCKET/PREFIX; its keys go in AWS_ACCESS_KEY_ID and "
        "AWS_SECRET_ACCESS_KEY");
  }
  const std::string& bucket = parts[0];
  std::string prefix;
  for (size_t i = 1; i < parts.size(); ++i) absl::StrAppend(&prefix, parts[i], "/");
  const std::string region = FirstSet({"AWS_REGION", "AWS_DEFAULT_REGION"}, "us-east-1");
  std::string endpoint = FirstSet({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, "");
  // Amazon's certificate does not cover a bucket with a dot in its name.
  const bool is_in_host = endpoint.empty() && bucket.find('.') == std::string::npos;
  if (endpoint.empty()) {
    endpoint = absl::StrCat("https://", is_in_host ? bucket + "." : "", "s3.", region,
                            ".amazonaws.com", region.starts_with("cn-") ? ".cn" : "");
  }
  auto server = HttpClient::For(endpoint, "", HttpClient::Proxy::kFromEnvironment);
  if (!server.ok()) {
    return absl::InvalidArgumentError("AWS_ENDPOINT_URL and AWS_REGION do not give a URL");
  }
  std::string name = absl::StrCat("s3://", bucket, "/", prefix);
  name.pop_back();
  return std::make_unique<InS3>(*std::move(server), name, is_in_host ? "/" : "/" + bucket + "/",
                                prefix, region);
}

}  // namespace gradwatch::daemon
