#include "rpc/tls/ciphertext.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static void consume_bytes(shoal_ciphertext_buffer *buffer, size_t size_bytes)
{
    buffer->start += size_bytes;
    if (buffer->start == buffer->end) {
        buffer->start = buffer->end = 0;
    }
}

static int read_input(BIO *bio, char *data, size_t size_bytes, size_t *read_bytes)
{
    shoal_ciphertext_buffer *input = &((shoal_ciphertext *)BIO_get_data(bio))->input;
    *read_bytes = shoal_min(size_bytes, input->end - input->start);
    if (*read_bytes == 0) {
        BIO_set_retry_read(bio);
        return 0;
    }
    BIO_clear_retry_flags(bio);
    memcpy(data, input->data + input->start, *read_bytes);
    consume_bytes(input, *read_bytes);
    return 1;
}

/* The session encrypts a record only if it fits, so a full buffer is an error and not a retry. */
static int write_output(BIO *bio, const char *data, size_t size_bytes, size_t *written_bytes)
{
    shoal_ciphertext_buffer *output = &((shoal_ciphertext *)BIO_get_data(bio))->output;
    BIO_clear_retry_flags(bio);
    if (size_bytes > sizeof output->data - output->end) {
        return 0;
    }
    memcpy(output->data + output->end, data, size_bytes);
    output->end += size_bytes;
    *written_bytes = size_bytes;
    return 1;
}

static long handle_control(BIO *, int command, long, void *)
{
    return command == BIO_CTRL_FLUSH;
}

/* Returns the process's method, which is never freed, or nullptr if its allocation fails. */
static const BIO_METHOD *get_bio_method(void)
{
    static BIO_METHOD *_Atomic shared_method;
    BIO_METHOD *method =
        shared_method == nullptr ? BIO_meth_new(BIO_TYPE_SOURCE_SINK, "shoal") : nullptr;
    if (method != nullptr) {
        BIO_meth_set_read_ex(method, read_input);
        BIO_meth_set_write_ex(method, write_output);
        BIO_meth_set_ctrl(method, handle_control);
        BIO_METHOD *expected = nullptr;
        if (!atomic_compare_exchange_strong(&shared_method, &expected, method)) {
            BIO_meth_free(method);
        }
    }
    return shared_method;
}

bool shoal_ciphertext_attach(shoal_ciphertext *ciphertext, SSL *ssl)
{
    /* `data` is not initialized, so that an idle connection makes few of its pages resident. */
    ciphertext->input.start = ciphertext->input.end = 0;
    ciphertext->output.start = ciphertext->output.end = 0;
    const BIO_METHOD *method = get_bio_method();
    BIO *bio = method != nullptr ? BIO_new(method) : nullptr;
    if (bio == nullptr) {
        return false;
    }
    BIO_set_data(bio, ciphertext);
    BIO_set_init(bio, 1);
    SSL_set_bio(ssl, bio, bio);
    return true;
}

ssize_t shoal_ciphertext_receive(shoal_ciphertext *ciphertext, int fd)
{
    shoal_ciphertext_buffer *input = &ciphertext->input;
    ssize_t received_bytes = TEMP_FAILURE_RETRY(recv(fd, input->data, sizeof input->data, 0));
    input->end = received_bytes > 0 ? (size_t)received_bytes : 0;
    return received_bytes;
}

bool shoal_ciphertext_flush(shoal_ciphertext *ciphertext, int fd)
{
    shoal_ciphertext_buffer *output = &ciphertext->output;
    while (output->end > 0) {
        ssize_t sent_bytes = TEMP_FAILURE_RETRY(
            send(fd, output->data + output->start, output->end - output->start, MSG_NOSIGNAL));
        if (sent_bytes < 0) {
            return false;
        }
        consume_bytes(output, (size_t)sent_bytes);
    }
    return true;
}
