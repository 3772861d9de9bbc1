/* Encodes a shoal_attribute as TensorFlow's AttrValue. */
#ifndef SHOAL_CLIENT_ATTRIBUTE_H
#define SHOAL_CLIENT_ATTRIBUTE_H

#include "client/batch.h"

/* Returns a message that is allocated in `batch` and borrows the attribute's name, strings and
 * tensors. Returns nullptr if the batch has failed. */
Shoal__Tf__AttrEntry *shoal_attribute_encode(shoal_batch *batch, const shoal_attribute *attribute);

#endif
