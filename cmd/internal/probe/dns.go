package probe

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
)

const (
	dnsHeader     = 12
	rcodeOK       = 0
	rcodeServFail = 2
)

var rcodeNames = []string{"NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"}

// dnsExchange asks one question (RFC 1035, section 4.1) with a 2-byte ID. A
// name that the operator chose has to resolve. Without one the question is for
// the root, which a healthy authoritative server may well refuse.
func dnsExchange(name string, kind uint16, id []byte) exchange {
	var question []byte
	for label := range strings.FieldsFuncSeq(name, func(r rune) bool { return r == '.' }) {
		question = append(append(question, byte(len(label))), label...)
	}
	question = append(binary.BigEndian.AppendUint16(append(question, 0), kind), 0, 1)
	request := slices.Concat(id, []byte{1, 0, 0, 1, 0, 0, 0, 0, 0, 0}, question) // recursion desired
	return exchange{request, func(reply []byte) error {
		const stray = strayError("the reply is no DNS answer to the question")
		if len(reply) < dnsHeader || !bytes.HasPrefix(reply, id) || reply[2]&0x80 == 0 {
			return stray
		}
		rcode, questions := int(reply[3]&0x0f), binary.BigEndian.Uint16(reply[4:])
		bareRefusal := questions == 0 && rcode != rcodeOK
		switch {
		case !bareRefusal && (questions != 1 || !startsWithFolded(reply[dnsHeader:], question)):
			return stray
		case rcode == rcodeOK, name == "" && rcode != rcodeServFail:
			return nil
		case rcode < len(rcodeNames):
			return fmt.Errorf("DNS answer %s", rcodeNames[rcode])
		}
		return fmt.Errorf("DNS answer with RCODE %d", rcode)
	}}
}

// startsWithFolded ignores the case of ASCII letters, as DNS does.
func startsWithFolded(b, prefix []byte) bool {
	lower := func(c byte) byte {
		if 'A' <= c && c <= 'Z' {
			return c | 0x20
		}
		return c
	}
	return len(b) >= len(prefix) && slices.EqualFunc(b[:len(prefix)], prefix, func(x, y byte) bool { return lower(x) == lower(y) })
}
