#include "check.h"

#include "base/secret.h"

TEST(a_proof_is_valid_for_one_secret_purpose_and_challenge)
{
    shoal_secret secret = shoal_secret_from_text("one");
    shoal_secret as_saved = shoal_secret_from_text(" one\r\n");
    shoal_secret other = shoal_secret_from_text("two");
    uint8_t proof[SHOAL_PROOF_BYTES];
    shoal_secret_compute_proof(&secret, "member", "abc", 3, proof);

    assert_true(shoal_secret_verify_proof(&as_saved, "member", "abc", 3, proof, sizeof proof));
    assert_false(shoal_secret_verify_proof(&other, "member", "abc", 3, proof, sizeof proof));
    assert_false(shoal_secret_verify_proof(&secret, "driver", "abc", 3, proof, sizeof proof));
    assert_false(shoal_secret_verify_proof(&secret, "member", "abd", 3, proof, sizeof proof));
    assert_false(shoal_secret_verify_proof(&secret, "member", "abc", 3, proof, 0));
}

TEST(a_proof_is_hmac_sha256)
{
    /* In Python: hmac.digest(hashlib.sha256(b"one").digest(), b"member\0abc", "sha256"). */
    static const uint8_t expected[] = {0x30, 0xfc, 0x09, 0xdb, 0x1f, 0xbd, 0x03, 0x84,
                                       0xb1, 0x9c, 0x49, 0x3d, 0x12, 0xfb, 0x3e, 0x22,
                                       0x67, 0x3a, 0xc6, 0xf0, 0x00, 0xb5, 0x87, 0x74,
                                       0x4a, 0x9c, 0xb7, 0xf5, 0x77, 0x31, 0x37, 0x66};
    shoal_secret secret = shoal_secret_from_text("one");
    assert_true(shoal_secret_verify_proof(&secret, "member", "abc", 3, expected, sizeof expected));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_proof_is_valid_for_one_secret_purpose_and_challenge),
        cmocka_unit_test(a_proof_is_hmac_sha256),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
