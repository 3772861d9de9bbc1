"""Communication between devices. PyTorch's NCCL or Gloo group moves the data, while Shoal provides
its rendezvous, detects the loss of a member, and decides whether its calls have succeeded.

Each module uses only those listed before it:

    store        the key-value store through which PyTorch's group connects
    backends     what differs between NCCL and Gloo
    group        a DeviceGroup, and the thread that aborts it
    agreement    the votes on whether a device group has connected, and its calls have ended
    elastic      the collectives of elastic steps
    transport    state transfer to a joining member
    collectives  the device calls of the torch.distributed backend
"""
