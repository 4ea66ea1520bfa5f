"""A folder that stands in for /sys, read by the agent's own code.

The H100 host has the values of two recordings in leptonai/gpud (Apache-2.0): sys-class-infiniband-h100.0 and lspci-vvv.
They are of different machines, so which adapter sits at which address is composed. AER's files follow the kernel's ABI
documentation.
"""

import struct

from gpufleet.agent.probe import kernel, pci, platform, rdma

# The same on all its ports, as recorded.
COUNTERS = {
    **dict.fromkeys(("link_downed", "link_error_recovery", "symbol_error", "local_link_integrity_errors"), 0),
    "excessive_buffer_overrun_errors": 15,
    "port_rcv_errors": 14,
    "port_rcv_packets": 317548853677,
    "port_xmit_packets": 315487941081,
}
CX7 = {"board_id": "MT_0000000838", "fw_ver": "28.41.1000", "hca_type": "MT4129"}
BLUEFIELD = {"board_id": "MT_0000000884", "fw_ver": "32.38.3056", "hca_type": "MT41692"}
UP = {"link_layer": "InfiniBand", "state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "400 Gb/sec (4X NDR)"}
ROCE = UP | {"link_layer": "Ethernet", "rate": "200 Gb/sec (2X NDR)"}
RAILS = ("mlx5_0", "mlx5_1", "mlx5_4", "mlx5_5", "mlx5_6", "mlx5_7", "mlx5_8", "mlx5_9")
# The bus of each root port. Its switch is on the next two, and has a GPU and an adapter.
ROOTS = (0x15, 0x37, 0x48, 0x59, 0x97, 0xB7, 0xC7, 0xD7)
ACS_OFF, SOURCE_VALIDATION, ACS_ON = 0, 0x1, 0x1D
ROUTES = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\tWindow\tIRTT\n"


def gpu_address(index):
    return f"0000:{ROOTS[index] + 4:02x}:00.0"


def switch_port(index, number=1):
    return f"0000:{ROOTS[index] + 2:02x}:{number:02x}.0"


class Sysfs:
    def __init__(self, root, monkeypatch):
        self.root = root
        monkeypatch.setattr(kernel, "in_container", lambda: False)
        for module, name, path in (
            *((kernel, "PCI", "pci"), (kernel, "INFINIBAND", "infiniband"), (platform, "EDAC", "edac")),
            *((rdma, "NET", "net"), (rdma, "ROUTES", "route")),
        ):
            monkeypatch.setattr(module, name, root / path)

    def write(self, folder, files):
        for name, value in files.items():
            (path := self.root / folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")

    def device(self, *way, **files):
        folder = self.root.joinpath("devices", *way)
        self.write(folder, {"numa_node": int(way[0] >= "0000:80")} | files)
        (self.root / "pci").mkdir(exist_ok=True)
        (self.root / "pci" / way[-1]).symlink_to(folder)
        self.errors(way[-1])
        self.acs(way[-1], ACS_OFF)

    def errors(self, address, correctable=0, nonfatal=0, fatal=0):
        texts = {
            "aer_dev_correctable": f"Receiver Error {correctable}\nBad TLP 0\nTOTAL_ERR_COR {correctable}",
            "aer_dev_nonfatal": f"Undefined 0\nTOTAL_ERR_NONFATAL {nonfatal}",
            "aer_dev_fatal": f"Undefined 0\nTOTAL_ERR_FATAL {fatal}",
        }
        self.write(f"pci/{address}", texts)

    def acs(self, address, control):
        """A PEX890xx port's capabilities: a serial number at 0x100, then others, then ACS at 0x170."""
        config = bytearray(4096)
        for place, kind, following in ((0x100, 0x03, 0x10C), (0x10C, 0x19, 0x170), (0x170, 0x0D, 0)):
            struct.pack_into("<I", config, place, following << 20 | 1 << 16 | kind)
        struct.pack_into("<HH", config, 0x174, 0x5F, control)
        (self.root / "pci" / address / "config").write_bytes(config)

    def port(self, name, files=(), **counters):
        self.write(f"infiniband/{name}/ports/1", dict(files) | {f"counters/{key}": n for key, n in counters.items()})

    def adapter(self, name, board=CX7, port=UP, address=None, counters=COUNTERS):
        self.write(f"infiniband/{name}", board)
        self.port(name, port, **counters)
        if address:
            (self.root / "infiniband" / name / "device").symlink_to(self.root / "pci" / address)

    def default_route(self, interface, metric=0):
        path = self.root / "route"
        before = path.read_text() if path.exists() else ROUTES
        path.write_text(f"{before}{interface}\t00000000\t0100000A\t0003\t0\t0\t{metric}\t00000000\t0\t0\t0\n")

    def h100_host(self):
        for index, (bus, name) in enumerate(zip(ROOTS, RAILS, strict=True)):
            switch, adapter = (f"0000:{bus:02x}:01.0", f"0000:{bus + 1:02x}:00.0"), f"0000:{bus + 5:02x}:00.0"
            for way in (switch[:1], switch, (*switch, switch_port(index)), (*switch, switch_port(index, 2))):
                self.device(*way)
            gpu = {"vendor": "0x10de", "device": "0x2330", "class": "0x030200"}
            self.device(*switch, switch_port(index), gpu_address(index), **gpu)
            self.device(*switch, switch_port(index, 2), adapter, current_link_width=16, max_link_width=16)
            self.adapter(name, address=adapter)
        self.adapter("mlx5_bond_0", BLUEFIELD, ROCE)
        self.port("mlx5_1", link_downed=255)
        # Where it has ACS on: a bridge of the chipset, and the switch by which the NVSwitches are managed.
        way = ("0000:80:01.0", "0000:81:00.0", "0000:82:00.0")
        for one in (("0000:00:0c.0",), way[:1], way[:2], way):
            self.device(*one)
        self.device(*way, "0000:83:00.0", **{"vendor": "0x10de", "device": "0x22a3", "class": "0x068000"})
        self.acs("0000:00:0c.0", SOURCE_VALIDATION)
        self.acs(way[-1], ACS_ON)
        return self

    def readings(self, **changes):
        found = platform.read() | {"virtual": False, "peer_memory": "nvidia-peermem"} | changes
        return {"rdma": rdma.ports(), "pci": pci.devices(), "platform": found}
