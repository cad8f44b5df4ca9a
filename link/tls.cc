#include "link/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509.h>

#include "absl/strings/str_cat.h"

namespace ringattn::link {
namespace {

template <typename T, typename Free>
std::unique_ptr<T, Free> Own(T* object, Free free) {
  return {object, free};
}

std::shared_ptr<SSL_CTX> NewContext(const SSL_METHOD* method) {
  std::shared_ptr<SSL_CTX> context(SSL_CTX_new(method), SSL_CTX_free);
  if (context == nullptr) return nullptr;
  SSL_CTX_set_min_proto_version(context.get(), TLS1_3_VERSION);
  SSL_CTX_set_mode(context.get(), SSL_MODE_ENABLE_PARTIAL_WRITE);
  SSL_CTX_set_num_tickets(context.get(), 0);
  // One system call then brings many records.
  SSL_CTX_set_read_ahead(context.get(), 1);
  SSL_CTX_set_default_read_buffer_len(context.get(), 256 << 10);
  return context;
}

// It dies with the process, so its dates only have to suit any client's clock.
bool SignItself(X509* certificate, EVP_PKEY* key) {
  X509_NAME* name = X509_get_subject_name(certificate);
  const auto* text = reinterpret_cast<const unsigned char*>("ringattn rank");
  return X509_set_version(certificate, X509_VERSION_3) == 1 &&
         ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) == 1 &&
         ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate), "20000101000000Z") == 1 &&
         ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate), "99991231235959Z") == 1 &&
         X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, text, -1, -1, 0) == 1 &&
         X509_set_issuer_name(certificate, name) == 1 && X509_set_pubkey(certificate, key) == 1 &&
         X509_sign(certificate, key, EVP_sha256()) > 0;
}

}  // namespace

absl::StatusOr<Tls> Tls::ForRank() {
  const auto context = NewContext(TLS_server_method());
  const auto key = Own(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  const auto certificate = Own(X509_new(), X509_free);
  const auto pem = Own(BIO_new(BIO_s_mem()), BIO_free);
  if (!context || !key || !certificate || !pem || !SignItself(certificate.get(), key.get()) ||
      SSL_CTX_use_certificate(context.get(), certificate.get()) != 1 ||
      SSL_CTX_use_PrivateKey(context.get(), key.get()) != 1 ||
      PEM_write_bio_X509(pem.get(), certificate.get()) != 1) {
    return TlsError("cannot make a certificate");
  }
  std::string text(BIO_ctrl_pending(pem.get()), 0);
  BIO_read(pem.get(), text.data(), text.size());
  return Tls{context, true, text};
}

absl::StatusOr<Tls> Tls::ForClient(const std::string& certificate) {
  const auto context = NewContext(TLS_client_method());
  const auto pem = Own(BIO_new_mem_buf(certificate.data(), certificate.size()), BIO_free);
  const auto trusted =
      Own(pem ? PEM_read_bio_X509(pem.get(), nullptr, nullptr, nullptr) : nullptr, X509_free);
  if (!context || !trusted ||
      X509_STORE_add_cert(SSL_CTX_get_cert_store(context.get()), trusted.get()) != 1) {
    return TlsError("cannot trust the rank's certificate");
  }
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  return Tls{context, false, certificate};
}

absl::Status TlsError(const std::string& what) {
  const char* cause = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return absl::UnavailableError(absl::StrCat(what, ": ", cause != nullptr ? cause : "it ended"));
}

}  // namespace ringattn::link
