// A JSON list of entries: a Trainer's state, or a notebook's output as Kaggle saves it.
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "daemon/replay/keyed_rows.h"
#include "daemon/replay/printed_lines.h"

namespace gradwatch::daemon {
namespace {

// Cuts the objects out of a JSON list, from a stream that need have no line ends.
class ListSplitter {
 public:
  // Returns true when `c` ends an object, which is then object().
  bool Add(char c) {
    if (depth_ > 0) object_ += c;
    if (in_string_) {
      in_string_ = std::exchange(escaped_, !escaped_ && c == '\\') || c != '"';
    } else if (c == '"') {
      in_string_ = true;
    } else if (c == '{' && depth_++ == 0) {
      object_ = "{";
    } else if (c == '}' && depth_ > 0) {
      return --depth_ == 0;
    } else if (c == ']' && depth_ == 0) {
      ended_ = true;
    }
    return false;
  }

  const std::string& object() const { return object_; }
  bool ended() const { return ended_; }

 private:
  std::string object_;
  int depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
  bool ended_ = false;
};

// Where the list of entries begins: a Trainer's log_history, or the whole document.
size_t FindList(std::string_view head) {
  constexpr std::string_view kBlank = " \t\r\n";
  const size_t first = head.find_first_not_of(kBlank);
  if (const size_t key = head.find("\"log_history\""); key != std::string_view::npos)
    return head.find('[', key);
  const size_t second = head.find_first_not_of(kBlank, first + 1);
  return head[first] == '[' && second != std::string_view::npos && head[second] == '{'
             ? first
             : std::string_view::npos;
}

absl::Status AddPrinted(const std::string& entry, uint64_t where, PrintedLines& lines) {
  const auto json = nlohmann::json::parse(entry, nullptr, /*allow_exceptions=*/false);
  if (!json.contains("data") || !json["data"].is_string()) {
    return absl::InvalidArgumentError(absl::StrCat("entry ", where, " has no text under 'data'"));
  }
  const auto& text = json["data"].get_ref<const std::string&>();
  for (const absl::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"))) {
    GW_RETURN_IF_ERROR(lines.Add({line.data(), line.size()}));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadJsonList(Source& source, const ColumnChoice& choice, RowBuilder& rows) {
  size_t skip = FindList(source.head());
  if (skip++ == std::string_view::npos) return absl::NotFoundError("no list");
  const bool printed =
      source.head().substr(skip, 100).find("\"stream_name\"") != std::string_view::npos;
  rows.account.format = printed ? "a notebook's output" : "a JSON list";
  rows.unit = "entry";
  KeyedRows keyed(choice, rows);
  PairFinder finder;
  ListSplitter list;
  uint64_t entries = 0;
  PrintedLines lines(choice, [&](std::string_view, const std::vector<Pair>& pairs) {
    return keyed.Add(pairs, entries, false);
  });
  for (std::optional<std::string_view> block; !list.ended() && (block = source.NextBlock());) {
    for (const char c : block->substr(std::exchange(skip, 0))) {
      if (list.Add(c)) {
        ++entries;
        GW_RETURN_IF_ERROR(printed ? AddPrinted(list.object(), entries, lines)
                                   : keyed.Add(finder.InJson(list.object()), entries, false));
      }
      if (list.ended()) break;
    }
    if (list.object().size() > Source::kMaxLineBytes) {
      return absl::ResourceExhaustedError(
          absl::StrCat("entry ", entries + 1, " is larger than 1 MiB"));
    }
  }
  rows.account.cut_off = !list.ended();
  GW_RETURN_IF_ERROR(lines.Flush());
  return keyed.Finish();
}

}  // namespace gradwatch::daemon
