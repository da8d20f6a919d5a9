package proxy

import (
	"bytes"
	"encoding/binary"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// streamThroughGate returns response as a client decodes it after streamResponse.
func streamThroughGate(t *testing.T, request kmsg.Request, response kmsg.Response) kmsg.Response {
	input := response.AppendTo(make([]byte, responseHeaderBytes+1)) // The extra byte is the header's tag count.
	binary.BigEndian.PutUint32(input, uint32(len(input)-sizeFieldBytes))

	source, output := bytes.NewReader(input), new(bytes.Buffer)
	f, err := readFrameStart(source, len(input))
	require.NoError(t, err)
	require.NoError(t, streamResponse(&frameStream{frame: f, source: source, destination: output}, request))
	require.Zero(t, source.Len())
	require.Equal(t, len(input), output.Len())
	require.LessOrEqual(t, cap(f.bytes), 2*streamChunkBytes)
	decoded, _, err := decodeResponse(&frame{bytes: output.Bytes()}, request)
	require.NoError(t, err)
	return decoded
}

// The records' sizes move the fields that follow them across a chunk boundary, one byte at a time.
func TestStreamedFetchResponseHasRecordsButNoAddresses(t *testing.T) {
	for size := 2*streamChunkBytes - 250; size < 2*streamChunkBytes; size++ {
		records, host := bytes.Repeat([]byte{0x81}, size), strings.Repeat("h", size%150)

		fetchRequest := &kmsg.FetchRequest{Version: 12 + int16(size%7)}
		fetch := fetchRequest.ResponseKind().(*kmsg.FetchResponse)
		populateFields(reflect.ValueOf(&fetch.Topics).Elem())
		fetch.Topics[0].Partitions[0].RecordBatches = records
		withoutAddresses := streamThroughGate(t, fetchRequest, fetch)
		require.Equal(t, fetch.AppendTo(nil), withoutAddresses.AppendTo(nil))
		fetch.Brokers = []kmsg.FetchResponseBroker{{Host: host}}
		actualFetch := streamThroughGate(t, fetchRequest, fetch).(*kmsg.FetchResponse)
		require.Equal(t, withoutAddresses.(*kmsg.FetchResponse).Topics, actualFetch.Topics)
		require.Empty(t, actualFetch.Brokers)

		shareRequest := &kmsg.ShareFetchRequest{Version: int16(size % 3)}
		share := shareRequest.ResponseKind().(*kmsg.ShareFetchResponse)
		populateFields(reflect.ValueOf(&share.Topics).Elem())
		share.Topics[0].Partitions[0].Records, share.ErrorMessage = records, &host
		withoutAddresses = streamThroughGate(t, shareRequest, share)
		require.Equal(t, share.AppendTo(nil), withoutAddresses.AppendTo(nil))
		share.NodeEndpoints = []kmsg.ShareFetchResponseNodeEndpoint{{Host: host}}
		actualShare := streamThroughGate(t, shareRequest, share).(*kmsg.ShareFetchResponse)
		require.Equal(t, withoutAddresses.(*kmsg.ShareFetchResponse).Topics, actualShare.Topics)
		require.Empty(t, actualShare.NodeEndpoints)
	}
}

func TestPaddingIsOneTaggedFieldOfExactSize(t *testing.T) {
	for size := 3; size < 17_000; size++ {
		end, err := skipTags(append(buildPadding(size), 0xff), 0)
		require.NoError(t, err)
		require.Equal(t, size, end)
	}
}

func TestTruncatedFetchResponseIsMalformed(t *testing.T) {
	response := &kmsg.FetchResponse{Version: 17}
	populateFields(reflect.ValueOf(&response.Topics).Elem())
	input := response.AppendTo(make([]byte, responseHeaderBytes+1))
	for size := range input {
		stream := &frameStream{frame: &frame{bytes: input[:size]}, destination: new(bytes.Buffer)}
		require.ErrorIs(t, streamResponse(stream, &kmsg.FetchRequest{Version: 17}), errMalformed)
	}
}
