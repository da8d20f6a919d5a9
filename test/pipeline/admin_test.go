//go:build real

package pipeline_test

import (
	"context"
	"strings"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/test/servers"
)

// getEndOffset returns the end offset of partition 0 of topic.
func (f *fixture) getEndOffset(topic string) int64 {
	request, partition := kmsg.NewPtrListOffsetsRequest(), kmsg.NewListOffsetsRequestTopicPartition()
	partition.Timestamp = -1
	request.Topics = []kmsg.ListOffsetsRequestTopic{{Topic: topic,
		Partitions: []kmsg.ListOffsetsRequestTopicPartition{partition}}}
	result := sendRequest(f, request.RequestWith).Topics[0].Partitions[0]
	require.Zero(f, result.ErrorCode)
	return result.Offset
}

func (f *fixture) deleteRecordsBefore(topic string, offset int64) {
	request := kmsg.NewPtrDeleteRecordsRequest()
	request.Topics = []kmsg.DeleteRecordsRequestTopic{{Topic: topic,
		Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Offset: offset}}}}
	require.Zero(f, sendRequest(f, request.RequestWith).Topics[0].Partitions[0].ErrorCode)
}

func (f *fixture) recreateTopic(topic string) {
	request := kmsg.NewPtrDeleteTopicsRequest()
	request.Topics = []kmsg.DeleteTopicsRequestTopic{{Topic: &topic}}
	require.Zero(f, sendRequest(f, request.RequestWith).Topics[0].ErrorCode)
	servers.WaitUntil(f, "the broker to delete "+topic, func() bool {
		metadataRequest := kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}
		return sendRequest(f, metadataRequest.RequestWith).Topics[0].ErrorCode != 0
	})
	f.kafka.CreateTopic(f, topic, 1)
}

func (f *fixture) setPartitionCount(topic string, partitionCount int32) {
	request := kmsg.NewPtrCreatePartitionsRequest()
	request.Topics = []kmsg.CreatePartitionsRequestTopic{{Topic: topic, Count: partitionCount}}
	require.Zero(f, sendRequest(f, request.RequestWith).Topics[0].ErrorCode)
}

func (f *fixture) setTopicConfig(topic, name, value string) {
	request := kmsg.NewPtrIncrementalAlterConfigsRequest()
	request.Resources = []kmsg.IncrementalAlterConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic,
		Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: name, Value: &value}},
	}}
	require.Zero(f, sendRequest(f, request.RequestWith).Resources[0].ErrorCode)
}

func (f *fixture) getTopicConfig(topic, name string) string {
	request := kmsg.NewPtrDescribeConfigsRequest()
	request.Resources = []kmsg.DescribeConfigsRequestResource{{ResourceType: kmsg.ConfigResourceTypeTopic,
		ResourceName: topic, ConfigNames: []string{name}}}
	return *sendRequest(f, request.RequestWith).Resources[0].Configs[0].Value
}

// listInternalTopics returns the names of the topics that have f.prefix, without that prefix.
func (f *fixture) listInternalTopics() (names []string) {
	for _, topic := range sendRequest(f, kmsg.NewPtrMetadataRequest().RequestWith).Topics {
		if name, hasPrefix := strings.CutPrefix(*topic.Topic, f.prefix+"."); hasPrefix {
			names = append(names, name)
		}
	}
	return names
}

func sendRequest[R any](f *fixture, send func(context.Context, kmsg.Requestor) (R, error)) R {
	client := f.kafka.NewClient(f)
	defer client.Close()
	response, err := send(f.Context(), client)
	require.NoError(f, err)
	return response
}
