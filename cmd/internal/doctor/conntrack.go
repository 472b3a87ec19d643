package doctor

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
)

// notrackTable is the nftables table that the advice makes.
const notrackTable = "weir_notrack"

func (e *exam) conntrack() {
	t := e.on("conntrack")
	var ports []uint16
	for _, addr := range e.listeners() {
		ports = append(ports, addr.Port())
	}
	slices.Sort(ports)
	ports = slices.Compact(ports)
	used, size := sysctl("net.netfilter.nf_conntrack_count"), sysctl("net.netfilter.nf_conntrack_max")
	if used <= 0 {
		t.ok("no connection is tracked")
		return
	}
	state := fmt.Sprintf("%s of %s entries are in use", table.Count(used), table.Count(max(size, 0)))
	if len(ports) == 0 {
		t.skip("%s; give --config to check weir's ports", state)
		return
	}
	const harm = "a full table drops new clients. The firewall must accept untracked packets to these ports"
	switch ours, err := trackedTo(ports); {
	case err != nil:
		t.warn(notrack(ports), "%s, and reading them failed (%v); %s", state, err, harm)
	case hasTable(notrackTable):
		t.ok("%s, %s on weir's ports; table %s exempts new flows", state, table.Count(ours), notrackTable)
	case ours > 0:
		t.warn(notrack(ports), "%s, %s on weir's ports; %s", state, table.Count(ours), harm)
	case len(e.Serving) > 0:
		t.ok("%s, none on weir's ports", state)
	default:
		t.warn(notrack(ports), "%s; unless a rule exempts weir's ports, each client takes one, and %s", state, harm)
	}
}

func notrack(ports []uint16) string {
	var list []string
	for _, port := range ports {
		list = append(list, strconv.Itoa(int(port)))
	}
	return "sudo nft " + text.Shell(fmt.Sprintf("table inet %s { "+
		"chain prerouting { type filter hook prerouting priority raw; udp dport { %s } notrack; }; "+
		"chain output { type filter hook output priority raw; udp sport { %[2]s } notrack; }; }", notrackTable, strings.Join(list, ", ")))
}

// trackedTo counts the UDP entries to ports, as they stream by.
func trackedTo(ports []uint16) (count int, err error) {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
	request.AddData(&nl.Nfgenmsg{})
	err = request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(m []byte) bool {
		proto := attribute(attribute(m[nl.SizeofNfgenmsg:], nl.CTA_TUPLE_ORIG), nl.CTA_TUPLE_PROTO)
		number, port := attribute(proto, nl.CTA_PROTO_NUM), attribute(proto, nl.CTA_PROTO_DST_PORT)
		if len(number) == 1 && number[0] == unix.IPPROTO_UDP && len(port) == 2 && slices.Contains(ports, binary.BigEndian.Uint16(port)) {
			count++
		}
		return true
	})
	return count, err
}

func attribute(b []byte, kind uint16) []byte {
	all, _ := nl.ParseRouteAttr(b) // a malformed one is as good as absent
	for _, a := range all {
		if a.Attr.Type&nl.NLA_TYPE_MASK == kind {
			return a.Value
		}
	}
	return nil
}

func hasTable(name string) bool {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETTABLE, 0)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: unix.NFPROTO_INET})
	request.AddData(nl.NewRtAttr(unix.NFTA_TABLE_NAME, nl.ZeroTerminated(name)))
	_, err := request.Execute(unix.NETLINK_NETFILTER, 0)
	return err == nil
}
