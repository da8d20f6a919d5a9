package proxy

import (
	"bytes"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// populateFields sets each slice in v to one element, and each broker's Host to "real-broker".
func populateFields(v reflect.Value) {
	switch v.Kind() {
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		populateFields(v.Index(0))
	case reflect.Struct:
		// The endpoint of a Streams application is not a broker address.
		if v.FieldByName("Port").IsValid() && !strings.HasPrefix(v.Type().Name(), "Streams") &&
			v.Type().Name() != "Endpoint" {
			v.FieldByName("Host").SetString("real-broker")
		}
		for i := range v.NumField() {
			if v.Type().Field(i).IsExported() {
				populateFields(v.Field(i))
			}
		}
	default:
	}
}

// This covers every API in kmsg, so it also fails if an upgrade adds a field with a broker address.
func TestNoSupportedResponseLeaksBrokerAddress(t *testing.T) {
	rewritten := map[string]bool{}
	for key := range int16(kmsg.MaxKey + 1) {
		maxVersion, isSupported := getMaxVersion(key)
		for version := int16(0); isSupported && version <= maxVersion; version++ {
			request := kmsg.RequestForKey(key)
			request.SetVersion(version)
			response := request.ResponseKind()
			populateFields(reflect.ValueOf(response).Elem())
			response.SetVersion(version)
			if !bytes.Contains(response.AppendTo(nil), []byte("real-broker")) {
				continue
			}
			name := kmsg.NameForKey(key)
			if needsRewriting(request) {
				require.True(t, rewriteResponse(response, func(int32, string, int32) (string, int32) {
					return "gate", 1
				}))
			} else {
				response = streamThroughGate(t, request, response)
			}
			require.NotContains(t, string(response.AppendTo(nil)), "real-broker", "%s v%d", name, version)
			rewritten[name] = true
		}
	}
	require.Len(t, rewritten, 7, "%v", rewritten)
}

func TestPlaceholderCoordinatorIsNotRewritten(t *testing.T) {
	response := &kmsg.FindCoordinatorResponse{ErrorCode: 15, NodeID: -1, Port: -1}
	require.False(t, rewriteResponse(response, nil))
}

func TestLimitVersionsIntersectsBrokerAndGateRanges(t *testing.T) {
	newRange := func(key kmsg.Key, minVersion, maxVersion int16) kmsg.ApiVersionsResponseApiKey {
		return kmsg.ApiVersionsResponseApiKey{ApiKey: key.Int16(), MinVersion: minVersion, MaxVersion: maxVersion}
	}
	response := &kmsg.ApiVersionsResponse{ApiKeys: []kmsg.ApiVersionsResponseApiKey{
		newRange(kmsg.Produce, 0, 13), newRange(kmsg.Fetch, 4, 99), newRange(kmsg.Metadata, 0, 5),
		newRange(kmsg.Heartbeat, 90, 99), newRange(kmsg.Envelope, 0, 0), newRange(9999, 0, 0),
	}}
	limitVersions(response)
	require.Equal(t, []kmsg.ApiVersionsResponseApiKey{
		newRange(kmsg.Produce, 0, 12), newRange(kmsg.Fetch, 4, new(kmsg.FetchRequest).MaxVersion()),
		newRange(kmsg.Metadata, 0, 5),
	}, response.ApiKeys)
}

func TestRequestWithTooManyElementsIsRejectedBeforeDecoding(t *testing.T) {
	for _, version := range []int16{0, 3, 9, 12} {
		for _, extra := range []int{0, 1} {
			body := newProduceRequest(version, -1, "t", encodeValues(validValue))
			body.TransactionID = new("id")
			body.Topics = append(body.Topics,
				kmsg.ProduceRequestTopic{Partitions: make([]kmsg.ProduceRequestTopicPartition, maxElementCount-3+extra)})
			r, err := parseRequest(&frame{bytes: encodeRequest(body, 1)})
			require.NoError(t, err)
			_, err = countElements(r)
			require.Equal(t, extra == 1, err != nil, "v%d", version)
		}
	}
}

func FuzzRequest(f *testing.F) {
	for _, version := range []int16{3, 9, 12} {
		f.Add(encodeRequest(newProduceRequest(version, -1, "t", encodeValues(validValue)), 1))
	}
	f.Add(encodeRequest(&kmsg.SASLHandshakeRequest{Mechanism: "PLAIN"}, 1))
	// The header declares 2^32-1 tagged fields but has none.
	f.Add([]byte("\x00\x00\x00\x0f\x00\x00\x00\x09\x00\x00\x00\x01\xff\xff\xff\xff\xff\xff\x0f"))
	f.Fuzz(func(t *testing.T, input []byte) {
		frame, err := readFrame(bytes.NewReader(input), maxRequestBytes)
		if err != nil {
			return
		}
		r, err := parseRequest(frame)
		if err != nil || r.body.Key() != kmsg.Produce.Int16() {
			return
		}
		if _, err := countElements(r); err != nil || r.decodeBody() != nil {
			return
		}
		reparsed, err := parseRequest(r.copyWithBody(r.bodyOffset, r.body))
		require.NoError(t, err)
		require.NoError(t, reparsed.decodeBody())
		require.Equal(t, r.body.AppendTo(nil), reparsed.body.AppendTo(nil))
	})
}
