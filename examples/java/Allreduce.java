import dev.shoal.Group;
import dev.shoal.Op;
import java.util.Locale;
import java.util.Random;

/**
 * Fits a line to points that are sharded over the members, by averaging their gradients. In an
 * elastic job a member may be killed at any time: the others continue, and its replacement receives
 * their state.
 *
 * <pre>shoal run -n 2:4 -- java --enable-native-access=ALL-UNNAMED -cp shoal.jar Allreduce.java
 * </pre>
 */
public final class Allreduce {
  private static final int STEP_COUNT = 300;
  private static final int BATCH_SIZE = 32;
  private static final double LEARNING_RATE = 0.1;

  private Allreduce() {}

  static void main() {
    double[] line = new double[2]; // Slope and intercept.
    int[] step = {0};
    try (Group group = new Group()) {
      Random random = new Random(group.member());
      while (true) {
        group.sync(line, step); // A joining member receives both here.
        if (step[0]++ == STEP_COUNT) {
          break;
        }
        double[] gradient = computeGradient(line, random);
        group.allreduce(gradient, Op.AVG);
        line[0] -= LEARNING_RATE * gradient[0];
        line[1] -= LEARNING_RATE * gradient[1];
      }
      if (group.rank() == 0) {
        System.out.printf(
            Locale.ROOT, "%d members found y = %.1f x + %.1f%n", group.size(), line[0], line[1]);
      }
    }
  }

  /** Returns the gradient of the squared error on a batch of noisy samples of y = 3 x + 2. */
  private static double[] computeGradient(double[] line, Random random) {
    double[] gradient = new double[2];
    for (int i = 0; i < BATCH_SIZE; i++) {
      double x = random.nextGaussian();
      double y = 3 * x + 2 + 0.1 * random.nextGaussian();
      double error = line[0] * x + line[1] - y;
      gradient[0] += error * x / BATCH_SIZE;
      gradient[1] += error / BATCH_SIZE;
    }
    return gradient;
  }
}
