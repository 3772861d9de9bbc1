package dev.shoal;

import java.util.Arrays;

/** The result of a call on a group: the members that contributed, which form the view after it. */
public final class Outcome {
  private final long epoch;
  private final int rank;
  private final int[] members;
  private final int[] lost;
  private final int joinedCount;

  Outcome(long epoch, int rank, int[] members, int[] lost, int joinedCount) {
    this.epoch = epoch;
    this.rank = rank;
    this.members = members;
    this.lost = lost;
    this.joinedCount = joinedCount;
  }

  public long epoch() {
    return epoch;
  }

  /** Returns this member's rank in this view. */
  public int rank() {
    return rank;
  }

  /** Returns the number of contributors. */
  public int size() {
    return members.length;
  }

  /** Returns the contributors' member ids, indexed by rank. */
  public int[] members() {
    return members.clone();
  }

  /** Returns the ids of the members that were in the previous outcome and are not in this one. */
  public int[] lost() {
    return lost.clone();
  }

  /** Returns the ids of the members that joined at this sync. */
  public int[] joined() {
    return Arrays.copyOfRange(members, members.length - joinedCount, members.length);
  }

  /** Returns the outcome of later calls in the same view: no lost or joined members. */
  Outcome withoutMembershipChanges() {
    return new Outcome(epoch, rank, members, new int[0], 0);
  }

  @Override
  public String toString() {
    return String.format(
        "Outcome{epoch=%d, rank=%d, members=%s, lost=%s, joined=%s}",
        epoch, rank, Arrays.toString(members), Arrays.toString(lost), Arrays.toString(joined()));
  }
}
