#include "shim/step/batch_place.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace gradwatch::shim {
namespace {

// The first dimension that most of a pass's tensors have. The input's wins a tie.
uint32_t BatchSizeOf(const std::vector<uint32_t>& leading) {
  std::map<uint32_t, size_t> counts;
  for (const uint32_t size : leading) ++counts[size];
  const auto most =
      std::ranges::max_element(leading, {}, [&](uint32_t size) { return counts[size]; });
  return most == leading.end() ? 0 : *most;
}

// Empty if the bad elements fill most of the batch, as after a BatchNorm.
std::optional<uint32_t> SampleOf(const Observation& bad, uint32_t batch_size) {
  const Summary& summary = bad.summary;
  if (batch_size == 0 || bad.leading == 0 || bad.leading % batch_size != 0) return std::nullopt;
  const int64_t each = summary.count / batch_size;
  if (each == 0 || 2 * summary.nonfinite() > summary.count + each) return std::nullopt;
  return summary.first_nonfinite / each;
}

// Whether the first dimension is the batch's, as far as the shapes and the job's notes show. If it
// were the sequence's, the pass would not end in it, or no list would have an item for each row.
bool LeadsWithBatch(uint32_t batch_size, const std::vector<uint32_t>& outputs,
                    const BatchPlace& place, std::span<const Note> notes) {
  const auto last = std::find_if(outputs.rbegin(), outputs.rend(), std::identity());
  const auto fits = [&](const Note& note) {
    return note.length == batch_size || note.length == size_t{batch_size} * place.micro_batches;
  };
  if (std::ranges::any_of(notes, fits)) return true;
  const bool has_list =
      std::ranges::any_of(notes, [](const Note& each) { return each.length > 1; });
  return !has_list && batch_size > 0 && last != outputs.rend() && *last % batch_size == 0;
}

// A name that was noted once in each micro-batch counts for this one. A list as long as the
// micro-batch, or as the whole batch, gives the sample's item.
std::vector<Note> NotesOn(const BatchPlace& place, uint32_t batch_size,
                          std::span<const Note> notes) {
  std::map<std::string_view, std::vector<const Note*>> by_name;
  for (const Note& note : notes) by_name[note.name].push_back(&note);
  std::vector<Note> chosen;
  for (const auto& [name, all] : by_name) {
    const bool each = all.size() == place.micro_batches;
    if (!each && all.size() != 1) continue;
    const Note& note = *all[each ? *place.micro_batch : 0];
    const size_t item =
        place.sample.value_or(0) + (each ? 0 : size_t{batch_size} * *place.micro_batch);
    if (!note.length) {
      chosen.push_back(note);
    } else if (place.sample && item < note.values.size() &&
               note.length == size_t{batch_size} * (each ? 1 : place.micro_batches)) {
      chosen.push_back({note.name, {note.values[item]}});
    }
  }
  return chosen;
}

}  // namespace

BatchPlace PlaceInBatch(std::span<const TensorInfo> catalog, std::span<const Observation> rows,
                        size_t bad, SampleChoice sample, std::span<const Note> notes,
                        std::vector<Note>* chosen) {
  BatchPlace place;
  std::vector<uint32_t> leading;
  std::vector<uint32_t> outputs;  // Of those, each module's first.
  uint32_t input = 0;  // The first dimension of the model's first argument, if that was read.
  bool in_forward = false;
  for (size_t row = 0; row < rows.size(); ++row) {
    const Kind kind = catalog[rows[row].tensor].kind;
    if (!Is(kind, kOfModule)) continue;
    const bool forward = PassOf(kind) == Pass::kForward;
    if (!std::exchange(in_forward, forward) && forward) {
      ++place.micro_batches;
      if (row <= bad) {
        leading.clear();
        outputs.clear();
        input = catalog[rows[row].tensor].name == kModelInput ? rows[row].leading : 0;
      }
    }
    if (row == bad && place.micro_batches > 0) place.micro_batch = place.micro_batches - 1;
    if (forward && (row <= bad || place.micro_batch == place.micro_batches - 1)) {
      leading.push_back(rows[row].leading);
      if (const std::string& name = catalog[rows[row].tensor].name; name == ModuleOf(name)) {
        outputs.push_back(rows[row].leading);
      }
    }
  }
  if (!place.micro_batch) return {};
  uint32_t batch_size = BatchSizeOf(leading);
  // A model may fold the positions into the first dimension.
  if (input > 1 && batch_size % input == 0) batch_size = input;
  if (sample.of > 0) batch_size = sample.of;
  if (LeadsWithBatch(batch_size, outputs, place, notes)) {
    place.sample = sample.first_nonfinite ? SampleOf(rows[bad], batch_size) : sample.number;
  }
  std::vector<Note> found = NotesOn(place, batch_size, notes);
  place.notes = TextOf(found);
  if (chosen != nullptr) *chosen = std::move(found);
  return place;
}

std::string TextOf(std::span<const Note> notes) {
  std::string text;
  for (const auto& [name, values, length] : notes) {
    absl::StrAppend(&text, text.empty() ? "" : "; ", name, length ? "=[" : "=",
                    absl::StrJoin(values, ", "), length > values.size() ? ", ..." : "",
                    length ? "]" : "");
  }
  return text.substr(0, kMaxNoteBytes);
}

}  // namespace gradwatch::shim
