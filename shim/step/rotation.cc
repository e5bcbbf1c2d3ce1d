#include "shim/step/rotation.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace gradwatch::shim {
namespace {

namespace fs = std::filesystem;

constexpr char kSparedPrefix[] = "spared-";  // A number and a dash follow.

bool WasSetAside(const std::string& path) {
  const std::string name = fs::path(path).filename();
  absl::string_view rest = name;
  if (!absl::ConsumePrefix(&rest, kSparedPrefix)) return false;
  const size_t digits = rest.find_first_not_of("0123456789");
  return digits > 0 && digits < rest.size() && rest[digits] == '-';
}

}  // namespace

void Rotation::Add(const std::string& path) {
  std::erase(keep_.settled, path);
  std::erase(keep_.recent, path);
  std::erase(deleted_, path);
  if (!keep_.harmed && keep_.recent.size() < kMaxCheckpoints) keep_.recent.push_back(path);
}

void Rotation::NoteDeleted(const std::string& path) {
  if (deleted_.size() == kMaxCheckpoints) deleted_.pop_front();
  deleted_.push_back(path);
}

bool Rotation::Spares(const std::string& path) const {
  if (!keep_.harmed) return IsFirstLeft(keep_.settled, path) || IsFirstLeft(keep_.recent, path);
  return std::ranges::count(keep_.settled, path) + std::ranges::count(keep_.recent, path) > 0;
}

bool Rotation::IsFirstLeft(const std::vector<std::string>& paths, const std::string& path) const {
  const auto first = std::ranges::find_if(paths, [&](const std::string& each) {
    std::error_code error;
    return Checkpoint{each}.is_url() ? std::ranges::count(deleted_, each) == 0
                                     : fs::exists(each, error);
  });
  return first != paths.end() && *first == path;
}

std::optional<std::string> Rotation::SetAside(const std::string& path, const std::string& folder) {
  if (!Spares(path)) return std::nullopt;
  std::error_code error;
  fs::path aside;
  for (int number = 0; aside.empty() || fs::exists(fs::symlink_status(aside, error)); ++number) {
    const std::string name = fs::path(path).filename();
    aside = fs::path(folder) / absl::StrCat(kSparedPrefix, number, "-", name);
  }
  fs::rename(path, aside, error);
  if (error) return std::nullopt;
  for (auto* paths : {&keep_.settled, &keep_.recent}) {
    std::replace(paths->begin(), paths->end(), path, aside.string());
  }
  return aside.string();
}

std::vector<std::string> Rotation::Released() const {
  std::vector<std::string> released;
  for (const auto* paths : {&keep_.settled, &keep_.recent}) {
    for (const std::string& path : *paths) {
      if (WasSetAside(path) && !Spares(path)) released.push_back(path);
    }
  }
  return released;
}

}  // namespace gradwatch::shim
