#include "base/status.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/output.h"
#include "daemon/cli/selection.h"
#include "daemon/views/page.h"

namespace gradwatch::daemon {

absl::Status WriteReport(const Selection& selection, const std::string& output) {
  const absl::StatusOr<Selected> selected = Select(selection);
  if (!selected.ok()) return selected.status();
  const std::string page = RenderPage(*selected->stores, selected->Latest().value_or(nullptr),
                                      selected->attempts, PageIs::kReport);
  GW_RETURN_IF_ERROR(WritePage(page, output));
  return selected->Finish();
}

}  // namespace gradwatch::daemon
