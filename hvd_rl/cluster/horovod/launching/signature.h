// Signs a rank's requests to horovodrun's store, which checks them in job_key.py.
//
// Horovod links no cryptographic library, so SHA-256 (FIPS 180-4) and HMAC (RFC 2104) are written out here.

#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

namespace horovod {
namespace launching {

constexpr size_t kBlockBytes = 64;

inline std::vector<int> FirstPrimes(size_t count) {
  std::vector<int> primes;
  for (int number = 2; primes.size() < count; ++number) {
    if (std::none_of(primes.begin(), primes.end(), [=](int prime) { return number % prime == 0; })) {
      primes.push_back(number);
    }
  }
  return primes;
}

// SHA-256's constants are the first 32 bits after the point of the primes' roots.
inline uint32_t FractionBits(double root) { return static_cast<uint32_t>(std::ldexp(root - std::floor(root), 32)); }

inline uint32_t Rotate(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

inline void AppendBigEndian(std::string& bytes, uint64_t number, int byte_count) {
  for (int index = byte_count - 1; index >= 0; --index) {
    bytes += static_cast<char>(number >> 8 * index);
  }
}

inline std::string Sha256(std::string message) {
  static const std::vector<int> primes = FirstPrimes(64);
  const uint64_t bit_count = 8 * message.size();
  message += '\x80';
  message.append((kBlockBytes - (message.size() + 8) % kBlockBytes) % kBlockBytes, '\0');
  AppendBigEndian(message, bit_count, 8);

  std::array<uint32_t, 8> hash;
  for (size_t index = 0; index < hash.size(); ++index) {
    hash[index] = FractionBits(std::sqrt(primes[index]));
  }
  for (size_t start = 0; start < message.size(); start += kBlockBytes) {
    std::array<uint32_t, 64> words{};
    for (size_t index = 0; index < kBlockBytes; ++index) {
      words[index / 4] = words[index / 4] << 8 | static_cast<uint8_t>(message[start + index]);
    }
    for (size_t index = 16; index < words.size(); ++index) {
      const uint32_t early = words[index - 15];
      const uint32_t late = words[index - 2];
      words[index] = words[index - 16] + (Rotate(early, 7) ^ Rotate(early, 18) ^ early >> 3) + words[index - 7] +
                     (Rotate(late, 17) ^ Rotate(late, 19) ^ late >> 10);
    }
    std::array<uint32_t, 8> state = hash; // the standard's a to h
    for (size_t round = 0; round < words.size(); ++round) {
      const uint32_t a = state[0];
      const uint32_t e = state[4];
      const uint32_t choice = (e & state[5]) ^ (~e & state[6]);
      const uint32_t majority = (a & state[1]) ^ (a & state[2]) ^ (state[1] & state[2]);
      const uint32_t first = state[7] + (Rotate(e, 6) ^ Rotate(e, 11) ^ Rotate(e, 25)) + choice +
                             FractionBits(std::cbrt(primes[round])) + words[round];
      const uint32_t second = (Rotate(a, 2) ^ Rotate(a, 13) ^ Rotate(a, 22)) + majority;
      state = {first + second, a, state[1], state[2], state[3] + first, e, state[5], state[6]};
    }
    for (size_t index = 0; index < hash.size(); ++index) {
      hash[index] += state[index];
    }
  }
  std::string digest;
  for (uint32_t word : hash) {
    AppendBigEndian(digest, word, 4);
  }
  return digest;
}

inline std::string Hmac(std::string key, const std::string& message) {
  if (key.size() > kBlockBytes) {
    key = Sha256(key);
  }
  key.resize(kBlockBytes, '\0');
  std::string inner_key;
  std::string outer_key;
  for (char byte : key) {
    inner_key += static_cast<char>(byte ^ 0x36);
    outer_key += static_cast<char>(byte ^ 0x5c);
  }
  return Sha256(outer_key + Sha256(inner_key + message));
}

// Returns the line of the request's head that holds its signature.
inline std::string SignatureHeader(const std::string& method, const std::string& path, const std::string& body) {
  const char* key = std::getenv("HOROVOD_JOB_KEY");
  std::string header = "Horovod-Signature: ";
  for (uint8_t byte : Hmac(key ? key : "", method + " " + path + "\n" + body)) {
    header += "0123456789abcdef"[byte / 16];
    header += "0123456789abcdef"[byte % 16];
  }
  return header + "\r\n";
}

} // namespace launching
} // namespace horovod
