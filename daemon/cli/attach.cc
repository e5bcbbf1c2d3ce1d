#include "daemon/cli/attach.h"

#include <nlohmann/json.hpp>

#include "base/status.h"
#include "base/text.h"
#include "daemon/cli/output.h"

namespace gradwatch::daemon {
namespace {

constexpr char kSiteCustomize[] =
#include "sitecustomize.inc"
    ;

}  // namespace

absl::StatusOr<std::map<std::string, std::string>> PrepareAttach(const AttachOptions& attach,
                                                                 const StopOptions& stop,
                                                                 const std::string& folder) {
  using Json = nlohmann::json;
  const std::string given = Variable("GRADWATCH_OPTIONS");
  Json options = Json::parse(given.empty() ? "{}" : given, nullptr, /*allow_exceptions=*/false);
  if (!options.is_object())
    return absl::InvalidArgumentError("GRADWATCH_OPTIONS must be a JSON object");
  if (!stop.on.empty()) options["stop_on"] = stop.on;
  for (const std::string& option : attach.options) {
    const size_t equals = option.find('=');
    if (equals == std::string::npos)
      return absl::InvalidArgumentError("--set takes NAME=VALUE, not " + option);
    const std::string value = option.substr(equals + 1);
    options[option.substr(0, equals)] = Json::accept(value) ? Json::parse(value) : Json(value);
  }
  GW_RETURN_IF_ERROR(WithOutput(folder + "/sitecustomize.py",
                                [](std::FILE* file) { std::fputs(kSiteCustomize, file); }));
  const std::string path = Variable("PYTHONPATH");
  return std::map<std::string, std::string>{
      {"GRADWATCH_ATTACH", "1"},
      {"GRADWATCH_OPTIONS", options.dump(-1, ' ', true, Json::error_handler_t::replace)},
      {"PYTHONPATH", path.empty() ? folder : folder + ":" + path}};
}

}  // namespace gradwatch::daemon
