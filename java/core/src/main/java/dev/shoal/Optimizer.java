package dev.shoal;

/**
 * The rule by which a server applies a gradient. Its state is on the server, and all clients share
 * it.
 */
public final class Optimizer {
  /** In the order of shoal_optimizer_kind. */
  enum Kind {
    SGD,
    ADAGRAD,
    ADAM
  }

  final Kind kind;
  final double learningRate;
  final double epsilon;
  final double initialAccumulator;
  final double beta1;
  final double beta2;

  private Optimizer(
      Kind kind,
      double learningRate,
      double epsilon,
      double initialAccumulator,
      double beta1,
      double beta2) {
    this.kind = kind;
    this.learningRate = learningRate;
    this.epsilon = epsilon;
    this.initialAccumulator = initialAccumulator;
    this.beta1 = beta1;
    this.beta2 = beta2;
  }

  public static Optimizer sgd(double learningRate) {
    return new Optimizer(Kind.SGD, learningRate, 0, 0, 0, 0);
  }

  /** Returns Adagrad with an initial accumulator of 0.1 and an epsilon of 1e-7. */
  public static Optimizer adagrad(double learningRate) {
    return adagrad(learningRate, 0.1, 1e-7);
  }

  public static Optimizer adagrad(double learningRate, double initialAccumulator, double epsilon) {
    return new Optimizer(Kind.ADAGRAD, learningRate, epsilon, initialAccumulator, 0, 0);
  }

  /** Returns Adam with betas of 0.9 and 0.999 and an epsilon of 1e-7. */
  public static Optimizer adam(double learningRate) {
    return adam(learningRate, 0.9, 0.999, 1e-7);
  }

  public static Optimizer adam(double learningRate, double beta1, double beta2, double epsilon) {
    return new Optimizer(Kind.ADAM, learningRate, epsilon, 0, beta1, beta2);
  }
}
