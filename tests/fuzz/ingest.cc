#include "tests/fuzz/ingest.h"

#include <array>
#include <optional>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "daemon/ingest/stream.h"
#include "daemon/push/alerts.h"
#include "daemon/serve/metrics.h"
#include "daemon/views/page.h"
#include "gradwatch/v1/ingest.pb.h"
#include "tests/daemon/live_daemon.h"
#include "tests/fuzz/frames.h"

namespace gradwatch::testing {
namespace {

void Feed(daemon::Node& node, std::string_view frames) {
  std::array<std::optional<daemon::IngestStream>, 4> streams;
  Seconds now = Now();
  for (const auto& [control, bytes] : SplitFrames(frames)) {
    node.Tick(now += control >> 3);
    std::optional<daemon::IngestStream>& stream = streams[control & 3];
    if (!stream) stream.emplace(node);
    v1::Batch message;
    if (!message.ParseFromString(bytes) || !stream->Receive(message, now).ok() ||
        (control & 4) != 0) {
      stream.reset();
    }
  }
  node.Flush(now);
}

}  // namespace

absl::StatusOr<uint64_t> FuzzIngest(std::string_view frames) {
  const TemporaryFolder folder("/dev/shm");
  // The second daemon starts from what the first has stored.
  for (const std::string_view input : {frames, std::string_view()}) {
    const auto node = OpenNode(folder.path());
    Feed(*node, input);
    daemon::AlertsOf(
        *node, [](const auto& incident, auto&) { return incident; }, {}, Now());
    const std::string scrape = daemon::RenderMetrics(*node, Now());
    if (scrape.find("\ngradwatch_store_healthy 1\n") == std::string::npos) {
      return absl::InternalError("the store has failed");
    }
    const std::vector<std::string> lines = absl::StrSplit(scrape, '\n');
    for (const std::string& line : lines) {
      if (line != Printable(line) || line.ends_with(" Nan") || line.ends_with("Inf")) {
        return absl::InternalError("a bad line in the scrape: " + line);
      }
    }
  }
  const auto stores = daemon::Stores::Open({folder.path()});
  GW_RETURN_IF_ERROR(stores.status());
  uint64_t steps = 0;
  std::vector<daemon::History*> all;
  for (const auto& history : (*stores)->attempts()) {
    all.push_back(history.get());
    daemon::RenderPage(**stores, history.get(), all, daemon::PageIs::kReport);
    steps += history->row().steps;
  }
  GW_RETURN_IF_ERROR((*stores)->status());
  return steps;
}

}  // namespace gradwatch::testing
