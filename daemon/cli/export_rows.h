// The tables that `export` writes, apart from their format.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "daemon/cli/commands.h"
#include "daemon/cli/table_writer.h"
#include "daemon/store/stores.h"

namespace gradwatch::daemon {

// Every table's columns begin with job, attempt and step.
struct ExportTable {
  using Write = std::function<void(const std::vector<Cell>&)>;

  std::vector<std::string> columns;
  void (*rows)(History& history, const ExportOptions& options, const Write& write);
};

ExportTable TableFor(const ExportOptions& options);

}  // namespace gradwatch::daemon
