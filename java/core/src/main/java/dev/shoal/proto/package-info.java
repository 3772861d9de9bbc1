/**
 * Builders for the messages that define a server, with TensorFlow's names and wire format.
 *
 * <p>They use no protobuf runtime, whose version would have to agree with that of Spark or Hadoop.
 */
package dev.shoal.proto;
