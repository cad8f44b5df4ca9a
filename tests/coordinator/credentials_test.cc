#include "coordinator/server/credentials.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "daemon/secrets.h"

namespace ringattn::coordinator {
namespace {

constexpr absl::Duration kGrace = absl::Seconds(10);
constexpr absl::Time kStart = absl::UnixEpoch();

TEST(Credentials, AReplacedTokenLapsesAfterItsGrace) {
  Credentials credentials({.client_token = "old", .worker_token = "crew"}, kGrace);
  const BearerToken& token = credentials.client_token();
  EXPECT_FALSE(token.Admits("Bearer new", kStart));
  EXPECT_FALSE(token.Admits("", kStart));

  const Access replaced = {.client_token = "new", .worker_token = "crew"};
  credentials.Update(replaced, kStart);
  credentials.Update(replaced, kStart + kGrace / 2);  // Reading it again changes nothing.
  EXPECT_TRUE(token.Admits("Bearer new", kStart));
  EXPECT_TRUE(token.Admits("Bearer old", kStart + kGrace * 0.9));
  EXPECT_FALSE(token.Admits("Bearer old", kStart + kGrace));
  EXPECT_FALSE(token.Admits("", kStart));
  EXPECT_FALSE(credentials.worker_token().Admits("Bearer new", kStart));
  EXPECT_TRUE(credentials.worker_token().Admits("Bearer crew", kStart + kGrace));
}

TEST(Credentials, FilesThatCannotBeReadChangeNothing) {
  Credentials credentials({.client_token = "old", .certificate = "PEM"}, kGrace);
  credentials.Update(absl::InvalidArgumentError("--token-file cannot be read"), kStart);
  EXPECT_TRUE(credentials.client_token().Admits("Bearer old", kStart + 2 * kGrace));
  EXPECT_FALSE(credentials.client_token().Admits("", kStart + 2 * kGrace));
  EXPECT_EQ(credentials.current().certificate, "PEM");
}

TEST(Credentials, APipeGivesItsTokenEveryTime) {
  int ends[2] = {};
  ASSERT_EQ(pipe(ends), 0);
  ASSERT_EQ(write(ends[1], "sesame\n", 7), 7);
  close(ends[1]);
  const std::string path = absl::StrCat("/proc/self/fd/", ends[0]);
  EXPECT_EQ(daemon::ReadToken("--token-file", path).value_or(""), "sesame");
  EXPECT_EQ(daemon::ReadToken("--token-file", path).value_or(""), "sesame");
  close(ends[0]);
}

}  // namespace
}  // namespace ringattn::coordinator
