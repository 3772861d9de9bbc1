/* The buffers between an SSL object and its socket. OpenSSL reads and writes one record of 16 KiB
 * at a time, and these buffers batch several into each system call. Private to this directory. */
#ifndef SHOAL_RPC_TLS_CIPHERTEXT_H
#define SHOAL_RPC_TLS_CIPHERTEXT_H

#include <sys/types.h>

#include <openssl/ssl.h>

#include "base/macros.h"

/* Eight full records with their headers and tags, and a KeyUpdate. */
constexpr size_t SHOAL_CIPHERTEXT_BUFFER_BYTES = 129 * SHOAL_KIB;

/* Holds the bytes [`start`, `end`) of `data`. Both offsets are 0 when it is empty. */
typedef struct shoal_ciphertext_buffer {
    size_t start;
    size_t end;
    char data[SHOAL_CIPHERTEXT_BUFFER_BYTES];
} shoal_ciphertext_buffer;

typedef struct shoal_ciphertext {
    shoal_ciphertext_buffer input;
    shoal_ciphertext_buffer output;
} shoal_ciphertext;

/* Empties `ciphertext`, which must outlive `ssl`, and makes `ssl` read and write it. Returns false
 * if an allocation fails. */
[[nodiscard]] bool shoal_ciphertext_attach(shoal_ciphertext *ciphertext, SSL *ssl);

/* Fills `input`, which must be empty, with one recv(), and returns its result. */
ssize_t shoal_ciphertext_receive(shoal_ciphertext *ciphertext, int fd);

/* Sends `output`. Returns false, with errno set, if any of it remains. */
[[nodiscard]] bool shoal_ciphertext_flush(shoal_ciphertext *ciphertext, int fd);

#endif
