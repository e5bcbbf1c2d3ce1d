// The file is text. Its first line is "posted-1 FORGOTTEN_UNTIL WEBHOOK...", and each of the others
// is "RAISED WEBHOOK/ID/SEVERITY", with "/series" after it for spikes that keep coming.
#include "daemon/push/ledger.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <sstream>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/file_lock.h"
#include "base/text.h"

namespace gradwatch::daemon {
namespace {

constexpr char kFormat[] = "posted-1";
constexpr size_t kMaxFileBytes = size_t{1} << 20;

std::string LineOf(const std::string& key, double raised) {
  return absl::StrFormat("%.0f %s\n", raised, key);
}

bool Write(const std::string& path, const std::string& text, std::ios::openmode mode) {
  MakePrivateFile(path);
  std::ofstream file(path, mode);
  file << text;
  file.close();
  return file.good();
}

// A rank's clock gave the time, so it may be any number.
double WholeSeconds(double time) { return time > 0 ? std::ceil(std::min(time, 1e11)) : 0; }

}  // namespace

std::string Ledger::NameFor(const std::string& url) {
  return absl::StrFormat("%016x", StableHash(url));
}

Ledger::Post::Post(const std::string& webhook, const Incident& incident)
    : key(absl::StrCat(webhook, "/", incident.id, "/", std::string(NameOf(incident.severity)),
                       incident.recurs() ? "/series" : "")),
      raised(WholeSeconds(std::max(incident.time, incident.raised_time))) {}

Ledger::Ledger(std::string path, std::set<std::string> webhooks)
    : path_(std::move(path)), webhooks_(std::move(webhooks)) {
  Read();
}

void Ledger::Read() {
  std::ifstream file(path_);
  std::string text(kMaxFileBytes, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  text.resize(file.gcount());
  std::istringstream lines(text);
  std::string line;
  std::getline(lines, line);
  std::istringstream header(line);
  std::string word;
  if (!(header >> word) || word != kFormat || !(header >> forgotten_until_)) return;
  while (header >> word) known_.insert(word);
  while (std::getline(lines, line)) {
    double raised = 0;
    if (std::istringstream(line) >> raised >> word &&
        webhooks_.contains(word.substr(0, word.find('/')))) {
      posts_[word] = raised;
    }
  }
  outdated_ = known_ != webhooks_ || !text.ends_with('\n');
}

bool Ledger::Has(const Post& post) const {
  const std::lock_guard lock(mutex_);
  return posts_.contains(post.key);
}

bool Ledger::MayHaveForgotten(const Post& post) const {
  const std::lock_guard lock(mutex_);
  return post.raised <= forgotten_until_;
}

void Ledger::Add(const Post& post) {
  const std::lock_guard lock(mutex_);
  if (posts_.size() >= kMaxPosts) ForgetOlderHalf();
  if (posts_.emplace(post.key, post.raised).second && !outdated_) {
    unsaved_ += LineOf(post.key, post.raised);
  }
}

void Ledger::ForgetOlderHalf() {
  std::vector<std::pair<double, std::string>> by_age;
  by_age.reserve(posts_.size());
  for (const auto& [key, raised] : posts_) by_age.emplace_back(raised, key);
  std::ranges::sort(by_age);
  by_age.resize(by_age.size() - kMaxPosts / 2);
  for (const auto& [raised, key] : by_age) posts_.erase(key);
  forgotten_until_ = std::max(forgotten_until_, by_age.back().first);
  outdated_ = true;
}

bool Ledger::Rewrite() const {
  if (webhooks_.empty()) return std::remove(path_.c_str()) == 0 || errno == ENOENT;
  std::string text =
      absl::StrFormat("%s %.0f %s\n", kFormat, forgotten_until_, absl::StrJoin(webhooks_, " "));
  for (const auto& [key, raised] : posts_) text += LineOf(key, raised);
  const std::string next = path_ + ".new";
  return Write(next, text, std::ios::trunc) && std::rename(next.c_str(), path_.c_str()) == 0;
}

void Ledger::Save() {
  const std::lock_guard lock(mutex_);
  const std::string lines = std::exchange(unsaved_, {});
  outdated_ = !(outdated_ ? Rewrite() : lines.empty() || Write(path_, lines, std::ios::app));
  if (!outdated_) return;
  failures_.Log(
      absl::StrCat("cannot write ", path_, ": ", std::generic_category().message(errno),
                   ". After a restart, a webhook may miss an incident or get one twice."));
}

}  // namespace gradwatch::daemon
