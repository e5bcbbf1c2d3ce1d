#include "daemon/archive/archive.h"

#include <algorithm>
#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/names.h"
#include "base/status.h"
#include "daemon/archive/keys.h"
#include "daemon/archive/sampling.h"

namespace gradwatch::daemon {
namespace {

using Source = Stores::Source;

// One call of Archive::Find.
class Search {
 public:
  Search(std::shared_ptr<Archive> archive, const Archive::Query& query)
      : archive_(std::move(archive)), query_(query) {}

  std::vector<Source> Run() && {
    const std::vector<std::string> jobs = Jobs();
    for (const std::string& job : jobs) ListAttemptsOf(job);
    // An attempt's name begins with the time of its start.
    std::ranges::sort(attempts_, std::greater());
    const bool is_one_job = !query_.job.empty() || jobs.size() == 1;
    const size_t most =
        is_one_job && !query_.for_rank ? Archive::kMaxAttemptsOfJob : Archive::kMaxAttemptsOfMany;
    const std::string named = KeyPart(query_.attempt);
    constexpr size_t kReadClosely = 2;
    size_t taken = 0;
    for (const auto& [name, job] : attempts_) {
      if (name == named && query_.for_rank) continue;
      if (name != named && ++taken > most) continue;
      AddAttempt(absl::StrCat(job, "/", name), name == named || taken <= kReadClosely);
    }
    while (!parents_.empty() && read_.size() < 2 * Archive::kMaxAttemptsOfJob) {
      AddAttempt(parents_.extract(parents_.begin()).value(), false);
    }
    if (taken > most) {
      Fail(absl::StrCat(taken - most, " older attempts in the archive"),
           absl::OutOfRangeError(is_one_job ? "there are too many" : "choose a job with --job"),
           /*dispensable=*/true);
    }
    if (sources_.empty()) Fail(NameOf(""), absl::NotFoundError(WhyNothing()));
    std::ranges::reverse(sources_);
    return std::move(sources_);
  }

 private:
  struct Listed {
    std::vector<HeadName> heads;  // The latest of each node.
    std::vector<std::string> keys;
  };

  std::string NameOf(const std::string& key) const {
    const std::string archive = archive_->bucket().name();
    return key.empty() ? "the archive " + archive : absl::StrCat(archive, "/", key);
  }

  void Fail(std::string name, const absl::Status& why, bool dispensable = false) {
    sources_.push_back(Source::Unreadable(std::move(name), why));
    sources_.back().dispensable = dispensable;
  }

  // Once the archive is out of reach, each further request would only wait for the same failure.
  std::vector<std::string> List(const std::string& folder) {
    if (is_away_) return {};
    auto names = archive_->bucket().List(folder, Bucket::kMaxListed);
    if (names.ok()) return *std::move(names);
    is_away_ = absl::IsUnavailable(names.status());
    Fail(NameOf(is_away_ ? "" : folder), names.status());
    return {};
  }

  // Each as "OWNER/JOB".
  std::vector<std::string> Jobs() {
    const std::string wanted = KeyPart(query_.job);
    std::vector<std::string> jobs;
    for (const std::string& owner :
         query_.owner.empty() ? List("") : std::vector{KeyPart(query_.owner)}) {
      if (owner == "lost+found") continue;
      const bool lists = query_.job.empty() || query_.for_rank;
      for (const std::string& job : lists ? List(owner) : std::vector{wanted}) {
        if (query_.job.empty() || WithoutNumber(job) == WithoutNumber(wanted)) {
          jobs.push_back(absl::StrCat(owner, "/", job));
        }
      }
    }
    return jobs;
  }

  void ListAttemptsOf(const std::string& first) {
    for (std::vector<std::string> jobs = {first}; !jobs.empty();) {
      const std::string job = std::move(jobs.back());
      jobs.pop_back();
      if (!listed_.insert(job).second) continue;
      for (std::string& name : List(job)) {
        if (name.starts_with(kAliasPrefix)) {
          jobs.push_back(job.substr(0, job.find('/') + 1) + name.substr(kAliasPrefix.size()));
        } else {
          attempts_.emplace_back(std::move(name), job);
        }
      }
    }
  }

  Listed ListHeads(const std::string& attempt) {
    std::map<std::string, std::pair<HeadName, std::string>> latest;
    for (const std::string& name : List(attempt + "/heads")) {
      const std::string key = absl::StrCat(attempt, "/heads/", name);
      const std::optional<HeadName> head = HeadName::Parse(name);
      if (!head) {
        Fail(NameOf(key), absl::DataLossError("it is not a head that this gradwatch knows"));
      } else if (auto& known = latest[head->node]; head->serial >= known.first.serial) {
        known = {*head, key};
      }
    }
    Listed listed;
    for (auto& [node, each] : latest) {
      listed.heads.push_back(std::move(each.first));
      listed.keys.push_back(std::move(each.second));
    }
    return listed;
  }

  // A head that was listed may have been replaced since.
  void AddAttempt(const std::string& attempt, bool closely) {
    constexpr int kTries = 3;
    if (!read_.insert(attempt).second) return;
    const size_t known = sources_.size();
    for (int tries = 1; !TryAttempt(attempt, closely, tries == kTries); ++tries) {
      sources_.resize(known);
    }
  }

  bool TryAttempt(const std::string& attempt, bool closely, bool is_last_try) {
    auto [heads, keys] = ListHeads(attempt);
    if (heads.empty() && !List(attempt + "/nodes").empty()) {
      if (!is_last_try) return false;
      Fail(NameOf(attempt + "/heads"), absl::DataLossError("no node's head is there"));
    }
    std::map<size_t, std::shared_ptr<const Object>> objects;
    std::vector<std::tuple<HeadName, std::string, absl::Status>> failed;
    std::vector<size_t> chosen;
    // Another node takes the place of one that cannot be read.
    for (bool again = true; again && !is_away_;) {
      again = false;
      chosen = ChooseHeads(heads, closely, query_.for_rank, Archive::kMaxNodesRead);
      objects.clear();
      for (const size_t i : chosen) {
        const auto object = archive_->Read(keys[i]);
        if (object.ok() && *object) {
          objects[i] = *object;
          continue;
        }
        if (absl::IsNotFound(object.status()) && !is_last_try) return false;
        is_away_ = absl::IsUnavailable(object.status());
        failed.emplace_back(heads[i], keys[i], absl::DataLossError(object.status().message()));
        again = failed.size() < Archive::kMaxNodesRead;
        if (!again || is_away_) break;
        heads.erase(heads.begin() + static_cast<ptrdiff_t>(i));
        keys.erase(keys.begin() + static_cast<ptrdiff_t>(i));
        break;
      }
    }
    std::erase_if(chosen, [&](size_t i) { return !objects.contains(i); });
    std::set<std::string> stories;
    for (const size_t i : chosen) stories.insert(heads[i].story);
    for (const auto& [head, key, why] : failed) {
      Fail(NameOf(key), why, stories.contains(head.story));
    }
    AddNodes(attempt, heads, chosen, objects);
    return true;
  }

  void AddNodes(const std::string& attempt, const std::vector<HeadName>& heads,
                const std::vector<size_t>& chosen,
                const std::map<size_t, std::shared_ptr<const Object>>& objects) {
    if (chosen.empty()) return;
    const int64_t latest = std::ranges::max(heads, {}, &HeadName::heard).heard;
    std::map<size_t, std::vector<uint32_t>> peers;
    for (size_t i = 0; i < heads.size(); ++i) {
      const auto speaker = std::ranges::find_if(
          chosen, [&](size_t other) { return TellsTheSame(heads[i], heads[other], latest); });
      if (objects.contains(i) || speaker == chosen.end()) continue;
      peers[*speaker].insert(peers[*speaker].end(), heads[i].ranks.begin(), heads[i].ranks.end());
    }
    for (auto each = chosen.rbegin(); each != chosen.rend(); ++each) {
      const std::string node = absl::StrCat(attempt, "/nodes/", heads[*each].node);
      const std::shared_ptr<const Object>& head = objects.at(*each);
      sources_.push_back({.name = NameOf(node),
                          .open =
                              [archive = archive_, node, head, is_over = query_.is_over] {
                                return SourceOf(archive, node + "/", head, is_over);
                              },
                          .archived = true,
                          .peers = std::move(peers[*each])});
      head->ForEach(kAskStarts.name, [&](const Row& row) {
        if (const std::optional<Descent> descent = Start::From(row).descent) {
          parents_.insert(absl::StrCat(attempt.substr(0, attempt.find('/')), "/",
                                       KeyPart(descent->job), "/", KeyPart(descent->attempt)));
        }
        return true;
      });
    }
  }

  std::string WhyNothing() {
    const std::string owner = KeyPart(query_.owner);
    const std::vector<std::string> owners = List("");
    if (owners.empty() || owner.empty()) return "no such job has reported to the archive";
    if (std::ranges::count(owners, owner) == 0) {
      return NoSuch("owner", owner, {owners.begin(), owners.end()}) + "; choose one with --owner";
    }
    const std::vector<std::string> jobs = List(owner);
    return NoSuch("job of " + owner, query_.job, {jobs.begin(), jobs.end()});
  }

  const std::shared_ptr<Archive> archive_;
  const Archive::Query& query_;
  std::vector<std::pair<std::string, std::string>> attempts_;  // Each name, with its "OWNER/JOB".
  std::set<std::string> listed_, read_, parents_;
  std::vector<Source> sources_;  // Until the end, the latest attempt's are first.
  bool is_away_ = false;
};

}  // namespace

std::vector<Source> Archive::Find(const Query& query) {
  return Search(shared_from_this(), query).Run();
}

absl::Status Archive::TryWriting(const std::string& owner) {
  const std::string key = absl::StrCat(KeyPart(owner), "/.", std::random_device()());
  GW_RETURN_IF_ERROR(bucket_->Put(key, ""));
  bucket_->Delete(key).IgnoreError();
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Object>> Archive::Read(const std::string& key,
                                                            int64_t version) {
  if (const auto known = remembered_.find({key, version}); known != remembered_.end()) {
    return known->second;
  }
  const absl::StatusOr<std::string> bytes = bucket_->Get(key);
  if (is_copy_ && absl::IsNotFound(bytes.status())) return nullptr;
  if (!bytes.ok()) return bytes.status();
  absl::StatusOr<std::shared_ptr<const Object>> object = Object::Parse(*bytes);
  if (!object.ok()) return object;
  remembered_bytes_ += (*object)->bytes();
  while (remembered_bytes_ > kMaxRememberedBytes && !oldest_first_.empty()) {
    remembered_bytes_ -= remembered_.extract(oldest_first_.front()).mapped()->bytes();
    oldest_first_.pop_front();
  }
  remembered_[oldest_first_.emplace_back(key, version)] = *object;
  return object;
}

}  // namespace gradwatch::daemon
