"""The test cluster's DNS: A records for HOST.SERVICE.NAMESPACE.svc.cluster.local.

Like CoreDNS, it publishes the ready endpoints that the controller manager has listed.
"""

import socket
import struct

HEADER_BYTES = 12
TYPE_A = 1
RESPONSE_FLAGS = 0x8580
NAME_ERROR = 3


def find_addresses(api, labels):
    if labels[3:] != ["svc", "cluster", "local"]:
        return []
    host, service, namespace = labels[:3]
    slices = api.list_objects(
        f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        f"?labelSelector=kubernetes.io/service-name={service}"
    )
    return [
        endpoint["addresses"][0]
        for endpoint_slice in slices
        for endpoint in endpoint_slice["endpoints"] or []
        if endpoint.get("hostname") == host and endpoint["conditions"]["ready"]
    ]


def build_response(api, query):
    labels, offset = [], HEADER_BYTES
    while length := query[offset]:
        labels.append(query[offset + 1 : offset + 1 + length].decode().lower())
        offset += 1 + length
    addresses = find_addresses(api, labels)
    flags = RESPONSE_FLAGS | (0 if addresses else NAME_ERROR)
    is_type_a = struct.unpack_from("!H", query, offset + 1)[0] == TYPE_A
    answers = [
        struct.pack("!HHHIH", 0xC000 | HEADER_BYTES, TYPE_A, 1, 0, 4) + socket.inet_aton(address)
        for address in addresses
        if is_type_a
    ]
    header = query[:2] + struct.pack("!5H", flags, 1, len(answers), 0, 0)
    return header + query[HEADER_BYTES : offset + 5] + b"".join(answers)


def serve_names(api, address):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((address, 53))
        while True:
            query, client = server.recvfrom(512)
            server.sendto(build_response(api, query), client)
