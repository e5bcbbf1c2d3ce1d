#include "daemon/serve/store_api.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/store/schema.h"

namespace gradwatch::daemon {
namespace {

using Json = nlohmann::json;

Json ToJson(const Row::Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return *integer;
  if (const auto* real = std::get_if<double>(&value)) return *real;
  const auto* bytes = std::get_if<std::string_view>(&value);
  return bytes == nullptr ? Json() : Json::binary({bytes->begin(), bytes->end()});
}

Row::Value ValueOf(const Json& json) {
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number_float()) return json.get<double>();
  if (!json.is_binary()) return {};
  const Json::binary_t& bytes = json.get_binary();
  return std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

class RemoteSource final : public StoreSource {
 public:
  explicit RemoteSource(std::unique_ptr<HttpClient> daemon) : daemon_(std::move(daemon)) {}

  absl::Status Ask(const Question& question, const Arguments& arguments,
                   const Visit& visit) override {
    const absl::StatusOr<std::string> body =
        daemon_->Send({.path = absl::StrCat(
                           kStoreRoute, std::string(question.name), "?attempt=", arguments.attempt,
                           "&sequence=", arguments.sequence, "&limit=", arguments.limit)});
    if (question.later != nullptr && absl::IsNotFound(body.status())) return absl::OkStatus();
    if (absl::IsNotFound(body.status())) return absl::UnavailableError(body.status().message());
    if (!body.ok()) return body.status();
    try {
      const Json answer = Json::from_cbor(*body);
      GW_RETURN_IF_ERROR(CheckStoreVersion(answer.at("store_version").get<int64_t>()));
      for (const Json& values : answer.at("rows")) {
        Row row;
        for (const Json& value : values) row.values.push_back(ValueOf(value));
        visit(row);
      }
    } catch (const Json::exception&) {
      return absl::UnavailableError("its answer is not a gradwatch daemon's");
    }
    return absl::OkStatus();
  }

 private:
  const std::unique_ptr<HttpClient> daemon_;
};

}  // namespace

absl::StatusOr<std::string> AnswerFrom(StoreSource& source, const Question& question,
                                       const StoreSource::Arguments& arguments) {
  Json rows = Json::array();
  GW_RETURN_IF_ERROR(source.Ask(question, arguments, [&](const Row& row) {
    Json& values = rows.emplace_back(Json::array());
    for (const Row::Value& value : row.values) values.push_back(ToJson(value));
  }));
  std::string body;
  Json::to_cbor({{"store_version", kStoreVersion}, {"rows", std::move(rows)}}, body);
  return body;
}

std::unique_ptr<StoreSource> SourceOf(std::unique_ptr<HttpClient> daemon) {
  return std::make_unique<RemoteSource>(std::move(daemon));
}

}  // namespace gradwatch::daemon
